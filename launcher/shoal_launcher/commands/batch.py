"""`shoal batch`: its flags, and the checks on them."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from shoal_common.imports import without_garbage_collection
from shoal_launcher.commands.batch_questions import question_options, take_question
from shoal_launcher.commands.client_options import (
    Remote,
    chat_option,
    model_option,
    remote_options,
    system_option,
)
from shoal_launcher.commands.generation_options import (
    GENERATION_FLAGS,
    asks_for_reasoning,
    generation_options,
)
from shoal_launcher.commands.terminal import note, printable
from shoal_launcher.errors import LaunchError
from shoal_launcher.settings.repeats import StrictCommand

if TYPE_CHECKING:
    from shoal_batch.rows.template import Template

_ROWS_FAILED, _UNFINISHED, _INTERRUPTED = 1, 3, 130
_FORMATS = ("text", "jsonl", "json", "csv", "tsv", "xlsx", "parquet", "arrow")
# The tasks that each flag is for.
_POOLING_FLAGS = {
    "query": {"rerank"},
    "prompt_name": {"embed", "rerank", "classify"},
    "dimensions": {"embed"},
    "raw_scores": {"classify"},
}
_FLAGS_OF_EVERY_TASK = {"truncate", "adapter_id", "priority"}
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".feather")


@click.command(cls=StrictCommand)
@click.argument(
    "source", metavar="INPUT", type=click.Path(exists=True, dir_okay=False, allow_dash=True)
)
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The JSON Lines file to write, or to resume.  [default: --export's name + .jsonl]",
)
@click.option(
    "--export",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write the input's columns with the answers beside them: .csv, .xlsx or .parquet.",
)
@click.option(
    "--overwrite-export",
    is_flag=True,
    help="Let --export replace a file that this job did not write, or that was changed since.",
)
@click.option(
    "--retry-failed",
    is_flag=True,
    help="Redo the rows that failed or were cut short. Those rows, --max-new-tokens, --truncate "
    "and --stop may have changed.",
)
@click.option(
    "--template",
    metavar="TEXT|FILE",
    help="Build each prompt from the row's columns, as in '{title}: {review}'.",
)
@click.option(
    "--format",
    type=click.Choice(_FORMATS, case_sensitive=False),
    help="The input's format.  [default: from its name, or for text from its content]",
)
@click.option("--column", metavar="NAME", help="The column or field that holds the prompt.")
@click.option(
    "--image-column",
    metavar="NAME",
    help="The column or field that holds a row's image: a path from the input's folder, a URL, or "
    "its bytes. Implies a chat.",
)
@click.option("--id-column", metavar="NAME", help="The column or field that holds the id.")
@click.option(
    "--ignore-column",
    metavar="NAME",
    multiple=True,
    help="A column or field to ignore although it has a parameter's name. Repeatable.",
)
@click.option(
    "--parameter-column",
    metavar="NAME",
    multiple=True,
    help="With --column or --template: a column, such as temperature, that is a parameter and not "
    "data. Repeatable.",
)
@click.option(
    "--header-line",
    metavar="N",
    type=click.IntRange(1, 2**31),
    help="The line of a table's header.  [default: the first that names the prompt's column]",
)
@click.option("--sheet", metavar="NAME", help="The sheet of an xlsx workbook to read.")
@click.option("--encoding", metavar="NAME", help="The input's encoding, if not UTF-8 or UTF-16.")
@click.option("--model-id", help="Start a private server for this model, in place of --server.")
@click.option(
    "--serve-args", metavar="FLAGS", help="More flags for that server, like '--num-shard 2'."
)
@click.option(
    "--task",
    type=click.Choice(["generate", "embed", "rerank", "classify"]),
    default="generate",
    show_default=True,
    help="What to do with each row. Unless it generates, --truncate keeps a text's first tokens.",
)
@click.option("--query", help="For --task rerank: the query of each row that has none of its own.")
@click.option("--prompt-name", help="To embed or rerank: one of the model's prompts, like query.")
@click.option("--dimensions", type=click.IntRange(1, 2**31), help="Shorten embeddings to this.")
@click.option(
    "--raw-scores",
    is_flag=True,
    default=None,
    help="For --task classify: give logits, and not probabilities.",
)
@question_options
@chat_option
@system_option
@model_option
@remote_options
@generation_options(max_new_tokens=None)
def batch(
    source: str,
    output: Path | None,
    export: Path | None,
    overwrite_export: bool,
    retry_failed: bool,
    template: str | None,
    model_id: str | None,
    serve_args: str | None,
    task: str,
    as_chat: bool,
    system: str | None,
    remote: Remote,
    parameters: dict[str, Any],
    **input_flags: Any,
) -> None:
    """Answer every row of a file, resumably.

    INPUT is CSV, TSV, xlsx, Parquet, Arrow, JSON Lines, a JSON array, or text with a prompt a line;
    - is standard input. If the job is stopped in any way, run the same command again to finish it.
    A plain prompt, outside a chat, is continued for 256 tokens unless --max-new-tokens is given.

    Exit status: 0 if every row has an answer, 1 if some failed or were cut short, 3 if the job is
    unfinished.
    """
    with without_garbage_collection():
        from shoal_batch import BatchError
        from shoal_batch.job.settings import JobSettings
        from shoal_batch.rows.parser import InputOptions
        from shoal_launcher.commands.batch_run import connect, run_batch

    serve = _serve_arguments(model_id, serve_args, remote)
    path = None if source == "-" else Path(source)
    output = output or _output_beside(export)
    _check_destinations(path, output, export)
    if question := take_question(input_flags):
        task, parameters = "decide", parameters | question
    _check_flags_of(task)
    for name in _POOLING_FLAGS:
        if (value := input_flags.pop(name)) is not None:
            parameters[name] = value
    prompts = _template(template, input_flags["column"])
    options = InputOptions(template=prompts, keep_cells=bool(export), task=task, **input_flags)
    chat = as_chat or bool(options.image_column) or asks_for_reasoning(parameters)
    flags = JobSettings(
        parameters=parameters, chat=chat, system=system, task=task, model=remote.model
    )
    try:
        connection = connect(serve, remote)
        tally = run_batch(
            path, options, flags, connection, output, export, overwrite_export, retry_failed
        )
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except click.UsageError:
        raise
    except (BatchError, LaunchError, click.ClickException) as error:
        click.echo(f"Error: {printable(str(error))}", err=True)
        sys.exit(_UNFINISHED)
    sys.exit(_ROWS_FAILED if tally.to_redo else 0)


def _check_flags_of(task: str) -> None:
    context = click.get_current_context()
    generating = {*GENERATION_FLAGS, "as_chat", "system", "image_column"} - _FLAGS_OF_EVERY_TASK
    tasks = {name: {"generate"} for name in generating} | _POOLING_FLAGS
    for option in context.command.params:
        name = option.name or ""
        is_given = context.get_parameter_source(name) is not ParameterSource.DEFAULT
        if task == "decide":
            if is_given and name in {*tasks, "task", "truncate"} - {"image_column"}:
                raise click.UsageError(f"{option.opts[0]} cannot be used with --ask")
        elif is_given and task not in tasks.get(name, {task}):
            raise click.UsageError(
                f"{option.opts[0]} needs --task {' or '.join(sorted(tasks[name]))}"
            )


def _output_beside(export: Path | None) -> Path:
    if export is None:
        raise click.UsageError("give --output for JSON Lines, --export for a table, or both")
    return Path(f"{export}.jsonl")


def _check_destinations(source: Path | None, output: Path, export: Path | None) -> None:
    from shoal_batch.export.exporter import FORMATS

    if str(output) == "-":
        raise click.UsageError("--output must be a file, which a job needs in order to resume")
    if output.suffix.lower() in _TABLE_SUFFIXES:
        note(
            f"{output} will hold JSON Lines, as --output always does. For a table, add --export "
            f"with another name, ending in {', '.join(FORMATS)}."
        )
    if export is None:
        return
    if export.suffix.lower() not in FORMATS:
        raise click.UsageError(f"--export {export} must end in one of {', '.join(FORMATS)}")
    for what, other in (("the input", source), ("--output", output)):
        if other and (
            export.resolve() == other.resolve()
            or (export.exists() and other.exists() and export.samefile(other))
        ):
            raise click.UsageError(f"--export {export} would overwrite {what}: choose another name")


def _template(flag: str | None, column: str | None) -> "Template | None":
    from shoal_batch import BatchError
    from shoal_batch.rows.template import Template

    if flag is None:
        return None
    if column:
        raise click.UsageError("give --column or --template, not both")
    try:
        return Template.from_flag(flag)
    except BatchError as error:
        raise click.BadParameter(str(error), param_hint="--template") from None


def _serve_arguments(model_id: str | None, flags: str | None, remote: Remote) -> list[str] | None:
    """The arguments of the private server that --model-id asks for, or None without that flag."""
    if model_id is None:
        if flags:
            raise click.UsageError("--serve-args needs --model-id")
        return None
    if remote.servers:
        raise click.UsageError("give --server or --model-id, not both")
    try:
        return ["--model-id", model_id, *shlex.split(flags or "")]
    except ValueError as error:
        raise click.UsageError(f"--serve-args: {error}") from None
