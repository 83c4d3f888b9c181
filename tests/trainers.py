"""A tiny trainer for every kind of model."""

import copy

import torch

from groupdis import METHODS, recipes
from groupdis.data import PAPER_ACTIONS, load_mnist
from groupdis.nn import GaussianMixturePrior, Network

TRAIN, TEST = load_mnist()
IMAGES, LABELS = TRAIN.images[:256], TRAIN.labels[:256]
CNN = Network((4, 8), (32,), "silu")
MLP = Network((), (48, 32), "relu", 0.5, he_init=False)


def noisy(images):
    return images * torch.rand_like(images)


def _grouped(groups=None, preset="default", **model):
    network = CNN if preset == "default" else MLP
    model = {
        "network": network,
        "discriminator": Network((), (16,), dropout=network.dropout),
    } | model
    return lambda **settings: recipes.grouped(
        IMAGES, groups, preset, copy.deepcopy(model), **settings
    )


def _context(actions=PAPER_ACTIONS, preset="default"):
    model = {"network": CNN, "latent": 6, "transition": Network((), (16,), "silu")}
    return lambda **settings: recipes.context_vae(IMAGES, actions, preset, model, **settings)


_BUILDERS = {
    "default": _grouped(),
    "thesis": _grouped(preset="thesis"),
    "by_digit_mixture_before": _grouped(
        LABELS, regularize="before", prior=GaussianMixturePrior(torch.eye(32)[:3])
    ),
    "deterministic_laplace": _grouped(
        stochastic=False, likelihood="gaussian", prior=torch.distributions.Laplace(0.0, 1.0)
    ),
    "deterministic_thesis_before": _grouped(preset="thesis", stochastic=False, regularize="before"),
    "plain": _grouped(preset="plain"),
    "context": _context(),
    "paper_with_a_function": _context([PAPER_ACTIONS[0], noisy], "paper"),
    "mixture_vae": lambda **s: recipes.vae(IMAGES, model={"network": CNN, "components": 3}, **s),
}
# Any other method of the table, as it stands there.
_BUILDERS |= {
    name: lambda name=name, **s: recipes.plan(name, IMAGES, LABELS, {"network": CNN}, **s).trainer()
    for name in METHODS
    if name not in (*_BUILDERS, "aae", "paper", "vae")
}
KINDS = list(_BUILDERS)


def tiny(kind="default", **settings):
    return _BUILDERS[kind](
        **{"steps": 6, "device": "cpu", "precision": "fp32", "warmup_steps": 2} | settings
    )


def trained(kind="default", **settings):
    return tiny(kind, **settings).fit(progress=False)


def same_weights(first, second):
    a, b = first.state_dict(), second.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name].cpu(), b[name].cpu()) for name in a)
