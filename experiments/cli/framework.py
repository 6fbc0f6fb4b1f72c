"""What all commands share: options from the config's fields, and errors as exit codes."""

from collections.abc import Callable, Collection, Sequence
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast, get_args

import typer
from pydantic import BaseModel
from typer.core import TyperArgument, TyperCommand

from experiments.cli.checks import check_early, check_inputs
from fedasr.corpora.reading import DEMO
from fedasr.errors import InputError, explain, printable
from fedasr.options.audit import PASSED_ON, AuditConfig
from fedasr.options.base import Options, read_config_file
from fedasr.options.lists import join_commas
from fedasr.version import VERSION

if TYPE_CHECKING:
    from fedasr.report.terminal import Console, ProgressBar

FAILED, BAD_INPUT, LEAK, INTERRUPTED = 1, 2, 3, 130

Command = Callable[..., None]
Flags = dict[str, Any]


class _PlainCommand(TyperCommand):
    def get_help(self, ctx: Any) -> str:
        # From Click 8.5 on, Typer 0.20 loses the help of an argument.
        declared = signature(cast(Command, self.callback)).parameters
        for argument in self.params:
            if isinstance(argument, TyperArgument):
                argument.help = get_args(declared[str(argument.name)].annotation)[1].help
        # Typer escapes its brackets for rich, even where rich does not print them.
        return super().get_help(ctx).replace("\\[", "[")

    def format_arguments(self, ctx: Any, formatter: Any) -> None:
        """Typer lists them with the options, so Click need not."""

    def invoke(self, ctx: Any) -> None:
        try:
            check_inputs(ctx.params)
            super().invoke(ctx)
        except KeyboardInterrupt:
            typer.echo("Stopped. Finished updates are kept: the same command resumes.", err=True)
            raise typer.Exit(INTERRUPTED) from None
        except Exception as error:
            if not (problems := explain(error)):
                raise
            for problem in problems:
                typer.echo(f"Error: {printable(problem)}", err=True)
            raise typer.Exit(BAD_INPUT if isinstance(error, InputError) else FAILED) from None


def application(*commands: Command) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback(invoke_without_command=True)(_root)
    for command in commands:
        app.command(cls=_PlainCommand)(command)
    return app


def takes(
    kind: type[BaseModel],
    names: Collection[str] = (),
    without: Collection[str] = (),
    optional: Collection[str] = (),
    of_audits: Collection[str] = (),
) -> Callable[[Command], Command]:
    """Flags for these fields, by default all, which are handed on as the first argument.

    Values stay text here, so that the config can name all that is wrong with them at once.
    """
    known = kind.model_fields | {name: AuditConfig.model_fields[name] for name in of_audits}
    order = sorted(
        names or known, key=lambda name: (not known[name].is_required(), name in PASSED_ON)
    )
    fields = {name: known[name] for name in order if name not in without}
    flags = [_flag(name, field, name in optional) for name, field in fields.items()]
    stand_ins = {name: DEMO for name in ("corpus", "out") if name in optional or name not in fields}
    hint = "A TOML file with these options as keys. Flags override it."
    flags.append(_keyword("config", Annotated[Path | None, typer.Option(help=hint)]))

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_options(config: Path | None, **arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in fields}
            options = read_config_file(config, fields) if config else {}
            if len(set(given.get("defense") or ())) > 1:
                raise InputError(
                    "--defense was given several times. Join defenses with +, as in clip+topk, or "
                    "set them against each other with `fedasr compare`."
                )
            for name, value in given.items():
                if isinstance(value, list) and value:
                    options[name] = ",".join(dict.fromkeys(value))
                elif value not in (None, []):
                    options[name] = value
            check_early(kind, stand_ins | options)
            from fedasr.hardware.machine import keep_freed_memory

            keep_freed_memory()
            command(options, **arguments)

        others = list(signature(command).parameters.values())[1:]
        parameters = [*flags, *(p.replace(kind=p.KEYWORD_ONLY) for p in others)]
        with_options.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        with_options.__annotations__ = {p.name: p.annotation for p in parameters}
        return with_options

    return decorate


def console() -> "Console":
    from fedasr.report.terminal import Console

    return Console()


def progress_bar(unit: str = "updates") -> "ProgressBar":
    from fedasr.report.terminal import ProgressBar

    return ProgressBar(unit)


def show(result: Any, folder: Path) -> None:
    from fedasr.report.render import render

    console().print_page(render(result), folder)


def gate(results: Sequence[Any], fail_on_leak: bool) -> None:
    if fail_on_leak and not all(result.passes for result in results):
        typer.echo("The gate fails: it passes only on `not detected`, or on a proof.", err=True)
        raise typer.Exit(LEAK)


def run(kind: type[Options], options: Flags) -> Sequence[Any]:
    from experiments.api import run_command

    with progress_bar("steps") as bar:
        results = run_command(kind, options, bar, bar.say)
    for result in results:
        show(result, Path(result.config["out"]))
    return results


def _flag(name: str, field: Any, optional: bool) -> Parameter:
    if field.default is False:
        switch = typer.Option(f"--{name.replace('_', '-')}", help=field.description)
        return _keyword(name, Annotated[bool | None, switch])
    shown = not field.is_required() and field.default not in (None, (), "")
    is_list = isinstance(field.default, tuple)
    default = join_commas(field.default) if is_list else field.default
    suffix = f"  [default: {default}]" if shown else ""
    if field.is_required() and not optional:
        suffix = "  [required]"
    option = typer.Option(help=field.description + suffix, show_default=False, metavar="VALUE")
    # A repeated list flag adds to the list, where it would otherwise replace it without a word.
    repeats = is_list or name == "defense"
    return _keyword(name, Annotated[(list[str] if repeats else str) | None, option])


def _keyword(name: str, annotation: Any) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _root(
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """Audit what a curious server can infer about speakers in federated speech recognition."""
    if version:
        typer.echo(f"fedasr {VERSION}")
        raise typer.Exit
