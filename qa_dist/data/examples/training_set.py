"""What a config trains on: which questions, in which windows, and answers of what length."""

import numpy as np

from qa_dist.config.schema import DataConfig
from qa_dist.data.encoding.corpus import ANSWER_NOT_FOUND, UNANSWERABLE, UNLABELLED, Corpus, Indices
from qa_dist.data.examples.windows import LARGEST_WINDOW, Windows, WindowShape
from qa_dist.data.store.encoded_file import PreparedData
from qa_dist.errors import InputError

MIN_MAX_SPAN = 15  # a small training set may lack the longer answers of the dev set
RARE_FRACTION = 0.01  # each of the papers' limits leaves out under this much of SQuAD
_MAX_SPECIAL_TOKENS = 4  # around a question and a passage
_WHOLE_SQUAD_PASSAGE = WindowShape(size=1000, overlap=300)


class TrainingSet:
    def __init__(
        self, corpus: Corpus, config: DataConfig, max_window: int = LARGEST_WINDOW.size
    ) -> None:
        self.corpus = corpus
        self.left_out: dict[str, int] = {}  # questions, by the reason
        self._is_selected = np.ones(len(corpus), bool)
        first, last = corpus.answers.T
        self._answer_lengths = np.where(first >= 0, last - first + 1, 0)
        self._leave_out("a blank or missing answer", first == UNLABELLED)
        self._leave_out("answer not found in its passage", first == ANSWER_NOT_FOUND)
        self.window_shape = self._choose_window_shape(config, self._skip_long_examples(config))
        if self.window_shape.size > max_window:
            self.window_shape = self._fit_overlap(max_window)
        if overlap := config.window_overlap:
            if overlap >= (size := self.window_shape.size):
                raise InputError(
                    f"data.window_overlap={overlap} must be under the {size} tokens of a window, "
                    "which data.max_passage_tokens and the encoder's input limit"
                )
            self.window_shape = WindowShape(size, overlap)
        self.windows = Windows(corpus, self.window_shape)
        has_answer = self.windows.get_answers(np.arange(len(self.windows)))[:, 0] >= 0
        is_cut = first >= 0
        is_cut[self.windows.question_of[has_answer]] = False
        self._leave_out("an answer too long for data.max_passage_tokens", is_cut)

        self.questions: Indices = np.flatnonzero(self._is_selected)
        if config.max_questions:  # a prefix of one order, so that a smaller sample is in a larger
            # Until a run has its seed, any sample stands for those of `sample_seed=train`.
            seed = 0 if config.sample_seed == "train" else config.sample_seed
            order = np.random.RandomState(seed).permutation(self.questions)
            self.questions = np.sort(order[: config.max_questions])
        self.examples = self.windows.select_windows(self.questions)  # indices into `windows`

    @property
    def has_unanswerable_questions(self) -> bool:
        return bool((self.corpus.answers == UNANSWERABLE).any())

    @property
    def needs_no_answer_slot(self) -> bool:
        """Return whether some question, or some window of one, has no answer."""
        return self.has_unanswerable_questions or len(self.examples) > len(self.questions)

    @property
    def answer_lengths(self) -> Indices:
        """Return the length in tokens of the answer to each of `questions`."""
        return self._answer_lengths[self.questions]

    def resolve_max_span(self, requested: int | None) -> int:
        return requested or int(self.answer_lengths.max(initial=MIN_MAX_SPAN))

    def _leave_out(self, reason: str, mask: np.ndarray) -> None:
        if count := int((self._is_selected & mask).sum()):
            self.left_out[reason] = count
        self._is_selected &= ~mask

    def _skip_long_examples(self, config: DataConfig) -> bool:
        """Leave out the examples over the limits, and return whether passages were limited."""
        questions = np.arange(len(self.corpus))
        applied_limits = []
        allowed_fraction = {"keep": 0, "skip_rare": RARE_FRACTION, "skip": 1}[config.long_examples]
        for part, lengths, limit in (
            ("passage", self.corpus.get_passage_lengths(questions), config.max_passage_tokens),
            ("question", self.corpus.questions.get_lengths(questions), config.max_question_tokens),
            ("answer", self._answer_lengths, config.max_answer_tokens),
        ):
            if limit and allowed_fraction and np.mean(lengths > limit) <= allowed_fraction:
                self._leave_out(f"{part} over {limit} tokens", lengths > limit)
                applied_limits.append(part)
        return "passage" in applied_limits

    def _choose_window_shape(self, config: DataConfig, skips_long_passages: bool) -> WindowShape:
        size = config.max_passage_tokens
        if config.long_examples == "skip" or not size:
            return LARGEST_WINDOW
        if skips_long_passages and size <= _WHOLE_SQUAD_PASSAGE.size:
            return _WHOLE_SQUAD_PASSAGE  # the papers evaluate whole passages
        return self._fit_overlap(size)

    def _fit_overlap(self, size: int) -> WindowShape:
        # An answer that is no longer than the overlap lies whole in some window.
        longest_answer = int(self._answer_lengths[self._is_selected].max(initial=0))
        return WindowShape(size, overlap=min(max(longest_answer, size // 3), size * 3 // 4))


def open_training_set(config: DataConfig, data: PreparedData) -> TrainingSet:
    """Open the training set, keeping a quarter of an encoder's input for the question."""
    corpus = data["train"].open_corpus()
    encoder = data.get("pretrained")
    if encoder and encoder.max_tokens:
        return TrainingSet(corpus, config, encoder.max_tokens * 3 // 4 - _MAX_SPECIAL_TOKENS)
    return TrainingSet(corpus, config)
