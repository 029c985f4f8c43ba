import pytest

from qa_dist.errors import InputError
from qa_dist.planning.grid import expand_grid
from qa_dist.sweep.job_records import Attempt, find_failure_cause
from tests.helpers import get_cli_error, invoke_cli, write_grid


def expand_point_names(tmp_path, text, overrides=None):
    points = expand_grid(str(write_grid(tmp_path, "demo", text)), {}, overrides or {}).points
    return [point.name for point in points]


def test_default_grid_covers_both_papers():
    points = expand_grid("papers", {}, {}).points
    assert (len(points), len({point.name for point in points})) == (39, 13)
    assert {point.config.train.seed for point in points} == {1, 2, 3}
    assert len(expand_grid("papers", {}, {"train.seed": "7"}).points) == 13
    overridden_points = expand_grid("papers", {}, {"train.seed": ["7", "8"]}).points
    assert sorted(point.config.train.seed for point in overridden_points) == [7] * 13 + [8] * 13


def test_variants_axes_and_exclusions_combine(tmp_path):
    text = """
variants:
  small: {model.hidden_size: 4}
  paper: {base: bidaf}
axes:
  train: {lr: [1e-3, 0.5]}
exclude:
  - {variant: small, train.lr: 0.001}
"""
    assert expand_point_names(tmp_path, text) == ["small lr=0.5", "paper lr=0.001", "paper lr=0.5"]


def test_settings_precedence_is_site_then_grid_then_overrides(tmp_path):
    grid = write_grid(
        tmp_path, "demo", "cluster: {qos: grid, account: grid}\naxes: {train.lr: [1, 2]}"
    )
    site = {"cluster.partition": "site", "cluster.qos": "site"}
    [point] = expand_grid(str(grid), site, {"cluster.account": "override", "train.lr": "3"}).points
    cluster = point.config.cluster
    assert (cluster.partition, cluster.qos, cluster.account) == ("site", "grid", "override")
    assert (point.config.train.lr, point.name) == (3, "demo")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("axis: {}", "did you mean 'axes'"),
        ("axes: {model.cel: [gru]}", "did you mean 'model.cell'"),
        ("axes: {model.cell: []}", "lists no values"),
        ("seeds: [one]", "train.seed='one'"),
        ("exclude: [{model.cell: gru}]", "leaves no runs"),
        ("include: grid.yaml", "leads back"),
        (
            f"seeds: {list(range(999))}\naxes: {{train.epochs: {list(range(1, 999))}}}",
            "limit is 10,000",
        ),
    ],
    ids=lambda text: text[:30],
)
def test_invalid_grid_is_rejected(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        expand_point_names(tmp_path, text)


def test_equal_values_in_different_notations_are_deduplicated(capsys, tmp_path):
    grid = write_grid(tmp_path, "demo", "axes: {train.lr: [1e-3, 0.001]}")
    assert "1 runs in" in invoke_cli(capsys, "sweep", "--grid", grid, "--dry-run").out


def test_run_id_depends_on_data_content_not_path(capsys, tiny_config_path, tmp_path):
    def get_directory_name(text):
        (tmp_path / "moved.json").write_text(text)
        arguments = (
            "--grid",
            write_grid(tmp_path, tiny_config_path),
            f"data.dev={tmp_path / 'moved.json'}",
        )
        output = invoke_cli(capsys, "sweep", "--dry-run", *arguments).out
        return output.split("seed=1")[1].split()[0]

    original = tiny_config_path.with_name("dev.json").read_text()
    original_name = get_directory_name(original)
    output = invoke_cli(capsys, "sweep", "--dry-run", "--grid", tmp_path / "grid.yaml").out
    assert original_name in output
    assert get_directory_name(original.replace("Where", "Whence")) != original_name


def test_a_dry_run_shows_the_sbatch_script_and_writes_nothing(capsys, tmp_path):
    command = "sweep", "--grid", "demo", "--cluster", "slurm", "--dry-run", "--out", tmp_path / "x"
    settings = (
        "cluster.max_array_size=5",
        "cluster.runs_per_gpu=1",
        "cluster.account=a b; touch $(x)",
    )
    script = invoke_cli(capsys, *command, "--site", "example", *settings).out
    for line in ("--array=0-4%5", "--array=0-1%2", "--gres=gpu:a100:1", "--requeue"):
        assert f"#SBATCH {line}\n" in script
    assert "#SBATCH --account='a b; touch $(x)'\n" in script
    assert "\nmodule load cuda\n" in script
    assert not (tmp_path / "x").exists()
    assert "'time'" in get_cli_error(capsys, *command, "cluster.sbatch={time: 5}")


@pytest.mark.parametrize(
    ("outcomes", "expected_failure"),
    [
        ("crashed crashed", False),
        ("crashed crashed crashed", True),
        ("crashed crashed crashed+ crashed", False),
        ("paused+ " * 50, False),
        ("paused paused paused", True),
        ("stopped running stopped running", False),
        ("deferred " * 7, False),
        ("failed", True),
    ],
)
def test_retries_are_bounded_unless_there_is_progress(outcomes, expected_failure):
    # A "+" marks an attempt that saved a new checkpoint.
    attempts = [
        Attempt(
            token="",
            restart=0,
            number=0,
            node=0,
            from_step=0,
            outcome=outcome.rstrip("+"),
            cause="why",
            progressed=outcome.endswith("+"),
        )
        for outcome in outcomes.split()
    ]
    assert bool(find_failure_cause(attempts, retries=2)) == expected_failure
