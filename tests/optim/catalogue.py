"""Every optimizer and mode under test, each with its formula for one row in float64 NumPy."""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
from numpy.linalg import norm

import rowmill as rm


def _idle_steps(s, t):
    gap, s["p"] = (t - s["p"] if s["p"] else 1), t
    return gap


def _count(s, gap, halflife):
    s["c"] = 1 + s["c"] * (
        1 if halflife is None else 0 if halflife == 0 else 2 ** (-gap / halflife)
    )
    return s["c"]


def _mu(g, s, h):
    s["v"] += np.mean(g**2)
    return h.lr / (np.sqrt(s["v"]) + h.eps)


def _with_decay(step):
    def formula(w, g, s, h, t):
        if getattr(h, "maximize", False):
            g = -g
        if h.decay == "l2":
            return step(w, g + h.weight_decay * w, s, h, t)
        return step(w, g, s, h, t) - h.lr * h.weight_decay * w

    return formula


@_with_decay
def sgd(w, g, s, h, t):
    s["m"] = h.momentum * s["m"] + (g if t == 1 else (1 - h.dampening) * g)
    return w - h.lr * (g + h.momentum * s["m"] if h.nesterov else s["m"])


@_with_decay
def adagrad(w, g, s, h, t):
    s["v"] = s["v"] + g**2
    rate = h.lr / (1 + (t - 1) * h.lr_decay)
    return w - rate * g / (np.sqrt(s["v"] + h.initial_accumulator_value) + h.eps)


@_with_decay
def rowwise_adagrad(w, g, s, h, t):
    return w - _mu(g, s, h) * g


def adagradw(w, g, s, h, t):
    gap, mu, rho = _idle_steps(s, t), _mu(g, s, h), 1 - h.lr * h.weight_decay
    c = _count(s, gap, None)
    if t <= h.start_step:
        return w - mu * g
    a = mu * np.sqrt(c) if h.warmup_cap is None else mu / h.lr * min(h.lr * c, h.warmup_cap)
    q = rho ** (min(gap, t - h.start_step) - 1) if h.decay == "lazy" else 1
    return q * (rho * w - a * g)


def _adam_direction(g, s, h, t):
    (b1, b2), s["c"] = h.betas, s["c"] + 1
    t = s["c"] if h.row_bias_correction else t
    s["m"] = b1 * s["m"] + (1 - b1) * g
    s["v"] = b2 * s["v"] + (1 - b2) * (np.mean(g**2) if h.rowwise else g**2)
    s["top"] = np.maximum(s["top"], s["v"]) if h.amsgrad else s["v"]
    return s["m"] / (1 - b1**t) / (np.sqrt(s["top"] / (1 - b2**t)) + h.eps)


@_with_decay
def adam(w, g, s, h, t):
    return w - h.lr * _adam_direction(g, s, h, t)


def lamb(w, g, s, h, t):
    u = _adam_direction(g, s, h, t) + h.weight_decay * w
    return w - h.lr * norm(w) / norm(u) * u


def lars(w, g, s, h, t):
    rate = h.lr * h.eta * norm(w) / (norm(g) + h.weight_decay * norm(w))
    s["m"] = h.momentum * s["m"] + rate * (g + h.weight_decay * w)
    return w - s["m"]


def ftrl(w, g, s, h, t):
    """The published form, with the first proximal term centred on the initial weights."""
    if "n" not in s:
        s["z"] = -h.beta / h.lr * w
    s["z"] = s["z"] + g - (np.sqrt(s["n"] + g**2) - np.sqrt(s["n"])) / h.lr * w
    s["n"] = s["n"] + g**2
    shrunk = np.sign(s["z"]) * np.maximum(abs(s["z"]) - h.l1, 0)
    return -shrunk / ((h.beta + np.sqrt(s["n"])) / h.lr + h.l2)


@_with_decay
def rmsprop(w, g, s, h, t):
    s["v"] = h.beta * s["v"] + (1 - h.beta) * np.mean(g**2)
    kept = max(h.min_shrinkage, 1 - np.clip(h.lr * h.ar_alpha * _idle_steps(s, t), 0, 1))
    return kept * w - h.lr * g / (np.sqrt(s["v"]) + h.eps)


def counter(w, g, s, h, t):
    gap = _idle_steps(s, t)
    c = _count(s, gap, h.halflife)
    a = mu = _mu(g + h.weight_decay * w if h.decay == "l2" else g, s, h)
    if t <= h.start_step:
        return w - mu * g
    if c > (np.floor(h.tail_threshold * h.largest) if h.tail_is_ratio else h.tail_threshold):
        a = {
            "equal": mu,
            "increase": mu * np.clip((h.largest / (c + 1)) ** h.adjustment, 1, 10),
            "decrease": mu * np.clip(((c + 1) / h.largest) ** h.adjustment, 0.1, 1),
            "sgd": h.lr / (np.sqrt(h.adjustment * c) + h.eps),
        }[h.lr_mode]
    if h.decay == "lazy":
        rho = 1 - h.lr * h.weight_decay
        return rho ** (min(gap, t - h.start_step) - 1) * (rho * w - a * g)
    rate = mu if h.decay == "l2" else h.lr
    return (1 - (h.halflife or 1) / c * h.weight_decay * rate) * w - a * g


@_with_decay
def cowclip(w, g, s, h, t):
    c = _count(s, _idle_steps(s, t), h.halflife)
    limit = c * max(h.weight_norm_coefficient * norm(w), h.lower_bound)
    return w - _mu(g, s, h) * min(1, limit / norm(g)) * g


FORMULAS = {
    "SGD": sgd,
    "Adagrad": adagrad,
    "RowwiseAdagrad": rowwise_adagrad,
    "AdagradW": adagradw,
    "Adam": adam,
    "AdamW": adam,
    "Lamb": lamb,
    "Lars": lars,
    "Ftrl": ftrl,
    "RowwiseRMSprop": rmsprop,
    "CounterAdagrad": counter,
    "CowClip": cowclip,
}

DECAY = {"weight_decay": 0.3}
TAIL = {"max_counter_every": 3, "adjustment": 0.7}
MODES = [
    *((name, {}) for name in FORMULAS),
    ("SGD", {"momentum": 0.9, "nesterov": True, **DECAY}),
    ("SGD", {"momentum": 0.5, "dampening": 0.3, "decay": "exact", **DECAY}),
    ("Adagrad", {"decay": "touched", "max_norm": 2.0, **DECAY}),
    ("Adagrad", {"lr_decay": 0.2, "initial_accumulator_value": 0.5, "maximize": True, **DECAY}),
    ("RowwiseAdagrad", {"decay": "l2", **DECAY}),
    ("RowwiseAdagrad", {"decay": "exact", "max_norm": 2.0, **DECAY}),
    ("AdagradW", {"start_step": 3, "warmup_cap": 0.12, **DECAY}),
    ("AdagradW", {"start_step": 3, "decay": "exact", **DECAY}),
    ("Adam", {"row_bias_correction": True, **DECAY}),
    ("AdamW", {"rowwise": True, "amsgrad": True, "decay": "exact", **DECAY}),
    ("Lamb", {"rowwise": True, **DECAY}),
    ("Lars", {"eta": 0.2, **DECAY}),
    ("Ftrl", {"beta": 1.0, "l1": 0.5, "l2": 0.1}),
    ("RowwiseRMSprop", {"ar_alpha": 4.0, "min_shrinkage": 0.5, **DECAY}),
    ("CounterAdagrad", {"halflife": 3, "decay": "l2", "lr_mode": "increase", **TAIL, **DECAY}),
    (
        "CounterAdagrad",
        {"lr_mode": "decrease", "tail_threshold": 0.5, "tail_is_ratio": True, **TAIL},
    ),
    ("CounterAdagrad", {"lr_mode": "sgd", "tail_threshold": 2, "start_step": 2, **DECAY}),
    ("CounterAdagrad", {"halflife": 0, "decay": "lazy", **DECAY}),
    ("CowClip", {"halflife": 2, "weight_norm_coefficient": 0.1, "decay": "l2", **DECAY}),
]


def label(mode):
    return "-".join([mode[0], *(f"{key}={value}" for key, value in mode[1].items())])


def build(mode, params, **overrides):
    name, options = mode
    return getattr(rm.optim, name)(params, **({"lr": 0.05} | options | overrides))


class Reference:
    """One table under a formula. Exact decay really visits every row."""

    def __init__(self, name, weight):
        self.formula, self.weight = FORMULAS[name], weight.detach().double().numpy().copy()
        self.states = [defaultdict(float) for _ in self.weight]
        self.t, self.largest = 0, 1

    def step(self, group, gradients):
        """`gradients` maps each touched row to its summed gradient."""
        self.t += 1
        if self.t % group.get("max_counter_every", np.inf) == 0:
            self.largest = 1 + max(state["c"] for state in self.states)
        h = SimpleNamespace(**group, largest=self.largest)
        for row, w in enumerate(self.weight):
            if row in gradients:
                w[:] = self.formula(w, gradients[row], self.states[row], h, self.t)
                w *= min(1, h.max_norm / norm(w)) if h.max_norm else 1
            elif h.decay == "exact" and self.t > group.get("start_step", 0):
                w *= 1 - h.lr * h.weight_decay
