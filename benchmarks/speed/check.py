"""That each NumPyro port is the same model as its Pyro original."""

from . import catalogue, step_models

TOLERANCE = 1e-6  # The Cholesky factor in gp_poisson loses some ten digits.


def _mismatch(name, is_case, options):
    from .peer import agreement, ports

    if is_case:
        case = catalogue.load(name, options)
        model, args = case.model, case.args
    else:
        model, args = step_models.load(name, options.data)
    if model is step_models.minibatched:  # With one batch of rows the density is not random.
        args = [arg[: step_models.BATCH] for arg in args]
    return agreement.mismatch(ports.port(name, args), model, args)


def run(options, launch):
    wrong = []
    for is_case, names in ((True, catalogue.CASES), (False, step_models.MODELS)):
        for name in catalogue.chosen(names, options):
            catalogue.ensure_reference(name, options, launch)
            mismatch = launch(_mismatch, name, is_case, options)
            print(f"{name:26}{'solve' if is_case else 'steps'}{mismatch:10.1e}", flush=True)
            wrong += [] if mismatch < TOLERANCE else [name]
    if wrong:
        raise SystemExit(f"These ports differ from their originals: {', '.join(wrong)}")
