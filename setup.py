"""Ships the top-level configs/ inside the package. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["repadapter_d2*"]), "repadapter_d2.configs"],
    package_dir={"repadapter_d2": "repadapter_d2", "repadapter_d2.configs": "configs"},
    package_data={
        "repadapter_d2.configs": ["*.yaml", "*/*.yaml"],
        "repadapter_d2.evaluation.report": ["*.html", "*.css", "*.js"],
    },
    include_package_data=False,
)
