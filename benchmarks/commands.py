"""Wall-clock time of the commands used on a login node, including process start-up."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import time_call
from benchmarks.tables import print_header, print_row
from fixtures.simulated import simulate_sweep
from qa_dist.config.site import load_site


def benchmark_commands() -> None:
    with tempfile.TemporaryDirectory() as directory:
        large_sweep = create_simulated_sweep(Path(directory), 200)
        report_sweep = create_simulated_sweep(Path(directory), 300)
        predictions = next(large_sweep.glob("runs/*/predictions.json"))
        commands = {
            '`python -c "import torch"`': ["-c", "import torch"],
            "`--help`": ["-m", "qa_dist", "--help"],
            "`evaluate`, dev 1.1": ["-m", "qa_dist", "evaluate", "squad-1.1-dev", predictions],
            "`status`, 1,000 runs": ["-m", "qa_dist", "status", large_sweep],
            "`leaderboard`, 1,000 runs": ["-m", "qa_dist", "leaderboard", large_sweep],
            "`report`, 300 configurations": ["-m", "qa_dist", "report", report_sweep],
        }
        rounds = [[time_python_command(command) for command in commands.values()] for _ in range(3)]
        print_header("command", "seconds, median of 3")
        for name, times in zip(commands, zip(*rounds, strict=True), strict=True):
            print_row(name, f"{statistics.median(times):.2f}")
        print(f"\nThat report is {(report_sweep / 'report.html').stat().st_size / 1e6:.1f} MB.")


def time_python_command(arguments: list) -> float:
    return time_call(lambda: subprocess.check_output([sys.executable, *arguments]))[1]


def create_simulated_sweep(directory: Path, configuration_count: int) -> Path:
    """Simulate five seeds per configuration, on the 10,570 questions of dev 1.1."""
    hidden_sizes = list(range(10, 10 + configuration_count // 4))
    grid = directory / f"{configuration_count}.yaml"
    grid.write_text(
        "base: bigru\nseeds: [1, 2, 3, 4, 5]\n"
        f"axes: {{model.hidden_size: {hidden_sizes}, model.modeling_layers: [0, 1, 2, 3]}}"
    )
    simulate_sweep(grid, directory / grid.stem, lambda _: 0.7, load_site(), distinct_count=23)
    return directory / grid.stem
