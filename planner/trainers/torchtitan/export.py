"""torchtitan's releases. They differ in format: 0.4 runs a Python recipe, and 0.2 reads a TOML file."""

from planner.trainers.launch import Exporter
from planner.trainers.torchtitan import job_file, recipe
from planner.trainers.torchtitan.flags import FLAGS, TOML_FLAGS
from planner.trainers.torchtitan.releases import NEWEST, OLDER

EXPORTER = Exporter(
    recipe.RELEASE,
    FLAGS,
    recipe.set_up,
    "recipe.py",
    obstacles=recipe.obstacles,
    traits=NEWEST,
    older=(
        Exporter(
            job_file.RELEASE,
            TOML_FLAGS,
            job_file.set_up,
            "job.toml",
            obstacles=job_file.obstacles,
            fixed={"loss_kernel": "plain"},
            forced=job_file.forced,
            nearest=job_file.nearest,
            traits=OLDER,
        ),
    ),
)
