"""The command line of the stage files."""

import argparse
from pathlib import Path

from deixis.model.errors import DeixisError, exit_on_mistake


def main(script: str) -> None:
    """`deepspeed train/stage*.py` starts the first file with the others as its arguments; they run in order."""
    parser = argparse.ArgumentParser(description="Train Deixis. The same command again resumes.", allow_abbrev=False)
    parser.add_argument(
        "extras", nargs="*", metavar="STAGE.py | key=value", help="further stages, and recipe overrides"
    )
    parser.add_argument(
        "--recipe", required=True, help="tiny, quickstart, finetune, llava-7b, recognizer, captioner or a YAML file"
    )
    parser.add_argument("--out", required=True, type=Path, help="the run's folder")
    parser.add_argument("--init", help="a release to start the first stage from")
    parser.add_argument("--data", action="append", default=[], help="a label file or a folder of them; repeatable")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # from the launcher, which also sets LOCAL_RANK
    arguments = parser.parse_intermixed_args()
    with exit_on_mistake():
        # Imported late, so that --help is quick and a missing extra is named.
        from deixis.train import ranks
        from deixis.train.recipe import load_recipe
        from deixis.train.run_folder import JOBS, job_name

        by_file = {f"{job_name(job)}.py": job for job in JOBS}
        files = [extra for extra in (script, *arguments.extras) if Path(extra).name in by_file]
        overrides = [extra for extra in arguments.extras if extra not in files]
        for override in overrides:
            if "=" not in override:
                raise DeixisError(f"{override!r} is neither a stage file nor key=value")
            if arguments.init and override.startswith(("model.", "model=")):
                raise DeixisError(f"{override}: with --init, the model's settings are the checkpoint's")
        recipe = load_recipe(arguments.recipe, overrides, arguments.data)
        stages = sorted({by_file[Path(file).name] for file in files}, key=JOBS.index)
        with ranks.process_group():
            from deixis.train.pipeline import run_stages

            run_stages(stages, recipe, arguments.out, arguments.init)
