"""The `vlgraft` command. Each subcommand imports what it needs, so `--help` answers at once."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from vlgraft import paths
from vlgraft.console import say, user_errors_as_messages

app = typer.Typer(
    help="Graft a vision encoder onto a language model, and train the pair on your data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

SOURCE = "a file, folder, quoted glob, s3:// prefix or Hub dataset"
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Write a setting to params.yaml. Repeatable."),
]


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to make it.")],
    data: Annotated[str | None, typer.Option(help=f"Rows to fine-tune on: {SOURCE}.")] = None,
    captions: Annotated[str | None, typer.Option(help="Rows to pretrain on, likewise.")] = None,
    test: Annotated[str | None, typer.Option(help="Test rows. Default: held out.")] = None,
    vision: Annotated[
        str | None, typer.Option(help="Encoder: a Hub id or folder, or null for text only.")
    ] = None,
    language: Annotated[
        str | None, typer.Option(help="Language model: a Hub id or folder.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Make a workspace for your data or, without --data, for the demo."""
    from vlgraft.scaffold import create_workspace

    sources = {"pretrain": captions, "finetune": data, "test": test}
    models = {"vision": vision, "language": language}
    with user_errors_as_messages():
        create_workspace(
            folder,
            {split: path for split, path in sources.items() if path},
            {role: name for role, name in models.items() if name},
            overrides or [],
        )
    say(f"Made a workspace. Its settings are in {folder / paths.PARAMS}. To train:")
    say(f"  cd {shlex.quote(str(folder))}\n  dvc repro")


@app.command()
def check(
    source: Annotated[str, typer.Argument(metavar="FILE", help=f"The rows: {SOURCE}.")],
    images: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where image paths start from.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line for each row.")] = False,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Use a setting, unsaved. Repeatable."),
    ] = None,
) -> None:
    """Show what training would see. In a workspace, with its settings."""
    from vlgraft.environment import quiet_dependencies

    quiet_dependencies()
    from vlgraft.check.command import check_source

    with user_errors_as_messages():
        check_source(source, images, as_json, overrides or [])


@app.command()
def run(
    experiment: Annotated[
        str | None, typer.Argument(help="A name from experiments.yaml. It runs under runs/.")
    ] = None,
    lists: Annotated[bool, typer.Option("--list", help="Show the experiments.")] = False,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Change a setting: in params.yaml, or for this experiment alone. Repeatable.",
        ),
    ] = None,
) -> None:
    """Run this workspace's pipeline, a named experiment or a sweep, as a Prefect flow."""
    from vlgraft.run import list_experiments, run_pipeline

    with user_errors_as_messages():
        if lists:
            list_experiments()
        else:
            run_pipeline(experiment, overrides or [])


@app.command()
def chat(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL_DIR] [PROMPT]",
            help=f"The default model is {paths.EXPORT}. With no prompt, it holds a conversation.",
        ),
    ] = None,
    images: Annotated[
        list[Path] | None,
        typer.Option("--image", metavar="FILE", exists=True, dir_okay=False, help="Repeatable."),
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_new_tokens: Annotated[int, typer.Option(help="The longest answer.")] = 256,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample from this share of the probability.")] = 1,
    top_k: Annotated[int, typer.Option(help="Sample from this many tokens. 0 is all.")] = 0,
    repetition_penalty: Annotated[float, typer.Option(help="Above 1 discourages repeats.")] = 1,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run code that comes with the tokenizer.")
    ] = False,
) -> None:
    """Ask the trained model once, or hold a conversation."""
    from vlgraft.chat.command import answer, converse, folder_and_prompt
    from vlgraft.environment import collect_less_often, quiet_dependencies

    quiet_dependencies()
    collect_less_often()
    with user_errors_as_messages():
        folder, prompt = folder_and_prompt(words or [])
        from vlgraft.chat.session import Chat, Sampling

        sampling = Sampling(max_new_tokens, temperature, top_p, top_k, repetition_penalty, seed)
        session = Chat(folder, system, trust_remote_code)
        if prompt is None:
            converse(session, images or [], sampling)
        else:
            answer(session, prompt, images or [], sampling)


@app.command()
def adopt(
    name: Annotated[str, typer.Argument(help="A sweep, an experiment, or a folder under runs/.")],
) -> None:
    """Write a sweep's winner, or any trial's settings, to params.yaml."""
    from vlgraft.adopt import adopt_trial

    with user_errors_as_messages():
        adopt_trial(name)


@app.command()
def serve() -> None:
    """Start the Prefect and MLflow UIs on this machine, and run what is scheduled there."""
    from vlgraft.run import serve_workspace

    with user_errors_as_messages():
        serve_workspace()


@app.command()
def join(node: Annotated[int, typer.Argument(help="Its line in the hostfile, from 0.")]) -> None:
    """Train on this node too, while the first runs `dvc repro`. For clusters with no ssh."""
    from vlgraft.config.params import load_settings
    from vlgraft.nodes import follow

    with user_errors_as_messages():
        follow(node, load_settings(paths.PARAMS).hardware)
