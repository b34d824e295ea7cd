"""A network that the library does not have, whole in one file: h' = tanh(W [h, inputs])."""

import numpy as np

from sddenet.kernels.language.elementary import tanh
from sddenet.kernels.language.primitives import features, inline, sync
from sddenet.kernels.layout import layer_at
from sddenet.kernels.networks.dense import dense_adjoint, dense_forward
from sddenet.policies.networks.layout import Cell, Matrix
from sddenet.policies.networks.recurrent import Recurrent


class Elman(Recurrent):
    kind, kernels = "elman", __name__

    def cell(self, inputs, window):
        return Cell(self.units, self.units, 0, [Matrix("sums", self.units, self.units + inputs, 0, 0)])

    def step(self, weights, carry, memory, inputs):
        hidden = np.tanh(weights["sums"] @ np.append(carry, inputs))
        return hidden, hidden, memory


@inline
def forward(tile, frame, following, k):
    plan = tile.plan
    dense_forward(tile, layer_at(tile, 0), frame, frame[plan.adjoints :])
    sync()
    for j in features(plan.units):
        output = tanh(frame[plan.adjoints + j])
        frame[plan.hidden + j], following[plan.carry + j] = output, output
    sync()


@inline
def adjoint(tile, frame, adj, k):
    plan = tile.plan
    for j in features(plan.units):
        output = frame[plan.hidden + j]
        frame[plan.adjoints + j] = (adj[plan.hidden + j] + adj[plan.carry + j]) * (1.0 - output * output)
        adj[plan.carry + j] = 0.0
    sync()
    dense_adjoint(tile, layer_at(tile, 0), frame, adj, k)
    sync()
