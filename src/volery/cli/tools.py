"""The commands that work on an environment or on trained runs. Imports are deferred, so that --help is quick."""

import contextlib
import json
import sys
import textwrap
from functools import partial

from volery.cli.settings import Options, Settings
from volery.common.errors import RunFailed, UserError
from volery.common.metrics import DEFAULT_MAX_EPISODE_STEPS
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
    if named or settings or options.config:
        with contextlib.redirect_stdout(sys.stderr):
            resolved = new_experiment(named | settings, options.config, options.trust_code).config
        print(resolved.to_toml(), end="")
        return
    print("algorithms:")
    for name in ALGORITHMS:
        print(_row(name, textwrap.fill(str(sys.modules[find_algorithm(name).__module__].__doc__), 100)))
    print("presets:")
    for name, summary in preset.summaries().items():
        print(_row(name, textwrap.fill(summary, 100)))
    print("to see the settings of a run: volery config sac --env Pendulum-v1")


def _folder_to_play(options: Options) -> RunFolder:
    if options.episodes is not None and not 1 <= options.episodes <= 1_000_000:
        raise UserError(f"--episodes is {options.episodes:,}, but must be from 1 to 1,000,000.")
    return RunFolder.existing(options.dir)


def _elsewhere(options: Options) -> Settings:
    keys = "env", "env_kwargs", "pixels.translator", "pixels.reverse_translator"
    return _without_empty(**{key: getattr(options, key) for key in keys})


def record(options: Options, _: Settings) -> None:
    folder = _folder_to_play(options)
    from volery.tools.evaluate import PolicyRunner, record

    open_runner = partial(PolicyRunner, folder, options.policy, None, options.trust_code, _elsewhere(options))
    demos, mean_return = record(open_runner, options.episodes, options.seed, options.out)
    shown = _format_return(mean_return, mean_return)
    print(f"wrote {options.out}: {demos.steps:,} steps in {demos.episodes:,} episodes, mean return {shown}")


def evaluate(options: Options, _: Settings) -> None:
    folder = _folder_to_play(options)
    from volery.runtime.simulator import building_once
    from volery.tools.evaluate import PolicyRunner, evaluate
    from volery.tools.outputs import output_path
    from volery.tools.video import SUFFIXES

    video = None if options.video is None else output_path(options.video, *SUFFIXES)
    # Whatever the environment prints is not part of the result.
    with (
        contextlib.redirect_stdout(sys.stderr),
        contextlib.nullcontext() if video else building_once(for_training=False),
    ):
        runner = PolicyRunner(
            folder, options.policy, options.max_episode_steps, options.trust_code, _elsewhere(options)
        )
        result = evaluate(runner, options.episodes, options.seed, video)
    count, faults, truncated = len(result["returns"]), result["faults"], result["cut_episodes"]
    if options.json:
        print(json.dumps(result))
    elif not faults:
        success = "" if result["success_rate"] is None else f", {result['success_rate']:.0%} success"
        mean, std = (_format_return(result[key], result["mean_return"]) for key in ("mean_return", "std_return"))
        print(
            f"mean return {mean} ± {std}{success} over {count} episode{'s' * (count > 1)}"
            f"{f', {truncated} cut off' * bool(truncated)} ({options.policy} policy, {result['updates']:,} updates)"
        )
    if video and not options.json:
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
    from volery.tools.report.report import report

    files, notes = report(options.dirs, options.out)
    for note in notes:
        print(f"warning: {note}", file=sys.stderr)
    print(*(f"wrote {file}" for file in files), sep="\n")
