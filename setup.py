"""Maps the top-level backends/ folder into the package. All other settings are in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[
        *find_packages(include=["multiquant*"]),
        *(f"multiquant.{name}" for name in find_packages(include=["backends*"])),
    ],
    package_dir={"multiquant": "multiquant", "multiquant.backends": "backends"},
    package_data={
        "multiquant": ["py.typed"],
        "multiquant.datasets": ["digits.csv.gz"],
        "multiquant.reports": ["*.html"],
        "multiquant.targets.c": ["kernels/*.c"],
    },
)
