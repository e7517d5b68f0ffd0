"""Each way from a case to its draws."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pyro
from pyro.infer import MCMC, NUTS, Predictive

import pyro_ext

from ..posteriors import DRAWS, with_iaf
from . import tune

OURS, NUMPYRO_NUTS = "ours", "numpyro_nuts"


@dataclass(frozen=True)
class Method:
    prepare: Callable
    """From a case's name, the case and a seed to the call that is timed."""
    compiles: bool = True
    rehearse: Callable | None = None
    """A short form of ``prepare``, to fill the cache where a cold run was cut short."""


def ours(name, case, seed):
    return lambda: pyro_ext.fit(case.model, *case.args, seed=seed, progress=False).sample(DRAWS)


def numpyro_nuts(name, case, seed):
    from .peer import nuts, ports

    return partial(nuts.sample, ports.port(name, case.args), seed, **tune.settings()[name])


def numpyro_flow(guide_name):
    def prepare(name, case, seed, short=False):
        from .peer import flows, ports

        steps = flows.CHUNK if short else flows.STEPS
        return partial(flows.sample, guide_name, ports.port(name, case.args), seed, DRAWS, steps)

    return Method(prepare, rehearse=partial(prepare, short=True))


def pyro_iaf(name, case, seed):
    return partial(with_iaf, case, seed)


def pyro_nuts(name, case, seed):
    """With the settings that are best for NumPyro's."""
    best = tune.settings()[name]

    def call():
        pyro.set_rng_seed(seed)
        kernel = NUTS(
            case.model, full_mass=best["dense_mass"], target_accept_prob=best["target_accept"]
        )
        mcmc = MCMC(kernel, best["draws"], best["warmup"], disable_progbar=True)
        mcmc.run(*case.args)
        draws = mcmc.get_samples()
        if derived := [site for site in case.reference if site not in draws]:
            draws |= Predictive(case.model, draws, return_sites=derived)(*case.args)
        return draws

    return call


# NUTS comes first among the peers, since its time is the limit for the others.
METHODS = {
    OURS: Method(ours),
    NUMPYRO_NUTS: Method(numpyro_nuts),
    "numpyro_iaf": numpyro_flow("AutoIAFNormal"),
    "numpyro_bnaf": numpyro_flow("AutoBNAFNormal"),
    "pyro_iaf": Method(pyro_iaf, compiles=False),
    "pyro_nuts": Method(pyro_nuts, compiles=False),
}
