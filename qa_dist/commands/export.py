"""qa-dist export: write a self-contained model."""

import sys
from argparse import Namespace

from qa_dist.model.serving.export import export_for_transformers, export_model


def run_command(options: Namespace) -> None:
    export = export_for_transformers if options.format == "transformers" else export_model
    export(options.run_dir, options.out_dir)
    print(options.out_dir)
    if (plugin_directory := options.out_dir / "plugin").exists():
        print(f"to load it elsewhere, put {plugin_directory} on PYTHONPATH", file=sys.stderr)
