"""Print the tables of docs/performance.md.

python -m benchmarks                      everything
python -m benchmarks presets --only bidaf
"""

import argparse

from benchmarks import (
    commands,
    encoder_answers,
    fine_tuning,
    inference,
    large_models,
    link,
    preparation,
    resources,
    table_refreshes,
    training,
)

SECTIONS = {
    "presets": training.benchmark_presets,
    "speedup": training.benchmark_speedup,
    "shapes": training.benchmark_shapes,
    "fast": training.benchmark_fast_preset,
    "fine-tuning": fine_tuning.benchmark_fine_tuning,
    "methods": fine_tuning.benchmark_methods,
    "encoder-answers": encoder_answers.benchmark_encoder_answers,
    "memory": large_models.benchmark_memory,
    "sharding": large_models.benchmark_sharding,
    "disk": large_models.benchmark_trial_disk,
    "link": link.benchmark_link,
    "inference": inference.benchmark_inference,
    "answering": inference.benchmark_prediction_latency,
    "resources": resources.benchmark_resources,
    "preparation": preparation.benchmark_preparation,
    "growth": preparation.benchmark_data_scaling,
    "long": preparation.benchmark_long_passages,
    "tables": table_refreshes.benchmark_table_refreshes,
    "commands": commands.benchmark_commands,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="|".join(SECTIONS))
    parser.add_argument("--only", help="one row of presets or shapes")
    options = parser.parse_args()
    for name in options.sections or SECTIONS:
        print(f"\n## {name}\n", flush=True)
        if options.only:
            SECTIONS[name](options.only)
        else:
            SECTIONS[name]()
