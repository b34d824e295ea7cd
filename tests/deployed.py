"""Holding a deployed policy to `simulate`."""

import numpy as np
from numpy.testing import assert_allclose

import sddenet as sd


def session_of(model):
    import onnx
    import onnxruntime

    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options)


def roll_out(file, fed):
    """The controls from time 0 on. Each input is (paths, calls, size), and begins with the history."""
    session, controls = session_of(file), []
    facts = session.get_modelmeta().custom_metadata_map
    memory = np.zeros((len(fed["x"]), int(facts["memory_size"])))
    for call in range(fed["x"].shape[1]):
        inputs = {name: values[:, call] for name, values in fed.items()}
        u, memory = session.run(["u", "next_memory"], inputs | {"memory": memory})
        controls.append(u)
    return np.stack(controls[int(facts["history_steps"]) :], axis=1)


def assert_deployed(problem, policy, folder, paths=3, **options):
    """Both the controller and the ONNX file, fed the simulated states, give the simulated controls."""
    run = sd.simulate(problem, policy, paths=paths, device="cpu", **options)
    last_noise = np.roll(run.noise, 1, axis=1)
    controller = policy.controller(paths=paths)
    controller.reset(run.history)
    controls = [controller.step(run.x[:, k], noise=last_noise[:, k]) for k in range(run.u.shape[1])]
    assert_allclose(np.stack(controls, axis=1), run.u, rtol=1e-11, atol=1e-11, equal_nan=False, err_msg="controller")

    fed = {"x": np.concatenate([run.history[:, :-1], run.x[:, :-1]], axis=1)}
    if policy.network.inputs == "noise":
        fed["noise"] = np.pad(last_noise, ((0, 0), (policy.history_steps, 0), (0, 0)))
    policy.export(folder / "policy.onnx", overwrite=True)
    assert_allclose(roll_out(folder / "policy.onnx", fed), run.u, rtol=1e-11, atol=1e-11, err_msg="ONNX")
    return run
