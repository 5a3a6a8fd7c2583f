"""The --version flag of both programs."""

import click

with_version = click.version_option(None, "-V", "--version", package_name="shoal")
