"""The commands that work on an environment or on trained runs. Imports are deferred, so that --help is quick."""

import contextlib
import json
import sys
import textwrap
from functools import partial
from pathlib import Path

from volery.cli.settings import Options, Settings
from volery.common.errors import RunFailed, UserError
from volery.common.locations import storage_at
from volery.common.metrics import DEFAULT_MAX_EPISODE_STEPS, require_episodes
from volery.runs.folder import RunFolder


def _row(name: str, text: str) -> str:
    return f"  {name:<13} " + textwrap.indent(text, " " * 16).lstrip()


def _without_empty(**arguments: object) -> Settings:
    return {key: value for key, value in arguments.items() if value}


def check(options: Options, settings: Settings) -> int:
    from volery.tools.check.check import check
    from volery.tools.check.findings import Finding

    problems = warnings = 0
    for line in check(
        _without_empty(env=options.env, algorithm=options.algorithm, presets=options.preset) | settings, options.config
    ):
        if isinstance(line, Finding):
            problems, warnings = problems + line.is_problem, warnings + (not line.is_problem)
            print(f"{'problem' if line.is_problem else 'warning'}: {line.message}")
            print(textwrap.indent(f"fix: {line.fix}\n", " " * 9) if line.fix else "", end="")
        else:
            print(_row(*line), flush=True)
    print(f"{problems or 'no'} problem{'s' * (problems != 1)}, {warnings or 'no'} warning{'s' * (warnings != 1)}")
    return 2 if problems else 0


def config(options: Options, settings: Settings) -> None:
    from volery.config import preset
    from volery.learner.algorithms import ALGORITHMS, find_algorithm
    from volery.runs.experiments import new_experiment

    named = _without_empty(algorithm=options.algorithm, presets=options.preset)
    notes: list[str] = []
    if options.from_zoo:
        from volery.config.zoo import read_zoo_entry

        if options.config or not (options.algorithm and "env" in settings):
            raise UserError("name the entry, and no --config: volery config ppo --env Acrobot-v1 --from-zoo ppo.yml")
        entry = read_zoo_entry(Path(options.from_zoo).expanduser(), options.algorithm.lower(), str(settings["env"]))
        settings, notes = entry.settings | settings, entry.notes
        for note in notes:
            print(f"warning: {note}", file=sys.stderr)
    if named or settings or options.config:
        with contextlib.redirect_stdout(sys.stderr):
            resolved = new_experiment(named | settings, options.config, options.trust_code).config
        print(*(f"# {note}\n" for note in notes), resolved.to_toml(), sep="", end="")
        return
    print("algorithms:")
    for name in ALGORITHMS:
        print(_row(name, textwrap.fill(str(sys.modules[find_algorithm(name).__module__].__doc__), 100)))
    print("presets:")
    for name, summary in preset.summaries().items():
        print(_row(name, textwrap.fill(summary, 100)))
    print("to see the settings of a run: volery config sac --env Pendulum-v1")


def _changes(options: Options) -> Settings:
    """The settings that replace a stored policy's own, for playing it."""
    keys = "env", "env_kwargs", "pixels.translator", "pixels.reverse_translator"
    return _without_empty(**{key: getattr(options, key) for key in keys})


def record(options: Options, _: Settings) -> None:
    require_episodes(options.episodes)
    folder = RunFolder.existing(options.dir)
    from volery.tools.evaluate import record
    from volery.tools.players import open_player

    opener = partial(open_player, folder.path, options.policy, options.trust_code, _changes(options))
    demos, mean_return = record(opener, options.episodes, options.seed, options.out)
    shown = _format_return(mean_return, mean_return)
    print(f"wrote {options.out}: {demos.steps:,} steps in {demos.episodes:,} episodes, mean return {shown}")


def evaluate(options: Options, _: Settings) -> None:
    from volery import api

    own = {key: getattr(options, key) for key in ("policy", "stochastic", "max_episode_steps", "video", "trust_code")}
    with contextlib.redirect_stdout(sys.stderr):  # whatever the environment prints is not part of the result
        result = api.evaluate(
            options.dir, episodes=options.episodes, seed=options.seed, **own, **_changes(options)
        ).model_dump()
    count, faults, truncated = len(result["returns"]), result["faults"], result["cut_episodes"]
    if options.json:
        print(json.dumps(result))
    elif not faults:
        success = "" if result["success_rate"] is None else f", {result['success_rate']:.0%} success"
        which = "" if storage_at(options.dir).is_file() else f"{options.policy} policy, "
        mean, std = (_format_return(result[key], result["mean_return"]) for key in ("mean_return", "std_return"))
        print(
            f"mean return {mean} ± {std}{success} over {count} episode{'s' * (count > 1)}"
            f"{f', {truncated} cut off' * bool(truncated)} ({which}{result['updates']:,} updates)"
        )
    if options.video and not options.json:
        print(f"wrote {options.video}")
    if faults:
        raise RunFailed(f"there is no score, as a bad step cut {len(faults)} of {count} episodes short: {faults[0]}.")
    if truncated:
        raise RunFailed(
            f"{truncated} of {count} episodes had not ended after {DEFAULT_MAX_EPISODE_STEPS:,} steps and were "
            "cut off, so their returns are incomplete.\nSet the length of an episode with --max-episode-steps N."
        )


def _format_return(value: float, mean: float) -> str:
    """A small `mean` selects significant digits, as two decimals would show such returns as zero."""
    return f"{value:.3g}" if 0 < abs(mean) < 0.1 else f"{value:,.2f}"


def export(options: Options, _: Settings) -> None:
    folder = RunFolder.existing(options.dir)
    from volery.tools.export import export

    description, messages = export(folder, options.policy, options.out, options.trust_code)
    for direction, tensors in ("input", description.inputs), ("output", description.outputs):
        for tensor in tensors:
            print(_row(direction, f"{tensor.name}: {tensor.dtype} [{', '.join(map(str, ['batch', *tensor.shape]))}]"))
    for key in "wrappers", "observation", "translator", "action_repeat":
        if (value := description.outside.get(key)) and value != 1:
            print(_row("left to you", textwrap.fill(f"{key}: {value}", 100)))
    if source := description.source:
        steps = "" if source.env_steps is None else f", {source.env_steps:,} steps"
        score = "not evaluated" if source.score is None else f"return {_format_return(source.score, source.score)}"
        own = f", with its own eval.{' and eval.'.join(source.evaluation)}" * bool(source.evaluation)
        print(_row("from", f"{source.run}, seed {source.seed}{steps}, {score}{own}"))
    print(*messages, sep="\n")


def paint(options: Options, _: Settings) -> None:
    from volery.tools.paint import paint

    strokes = paint(options.dir, options.policy, options.image, options.out, options.grid, options.trust_code)
    print(f"wrote {options.out}: {strokes:,} strokes")


def translate(options: Options, settings: Settings) -> None:
    if not (options.dir or options.apply or options.out or options.reverse):
        from volery import api

        api.translate(settings.pop("source", None), settings.pop("target", None), run_dir=options.run_dir, **settings)
        return
    if not (options.dir and options.apply and options.out) or settings or options.run_dir:
        raise UserError(
            "to train: volery translate --source PATH --target PATH\n"
            "to apply: volery translate RUN --apply IMAGE --out FILE\n"
            "to continue: volery resume RUN"
        )
    from volery.tools.translate import apply_translator

    count, problems = apply_translator(options.dir, options.apply, options.out, options.reverse)
    print(f"wrote {options.out}: {count:,} picture{'s' * (count != 1)}")
    if problems:
        raise UserError("\n".join(problems))


def report(options: Options, _: Settings) -> None:
    require_episodes(options.episodes)
    from volery.tools.report.report import report

    files, notes = report(options.dirs, options.out, options.episodes, options.baseline, options.trust_code)
    for note in notes:
        print(f"warning: {note}", file=sys.stderr)
    print(*(f"wrote {file}" for file in files), sep="\n")
