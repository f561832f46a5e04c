"""OpenVINO answers only where it agrees with torch. One test exports in a process; the others do it in their own."""

import io
import json
import os
import subprocess
import sys
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from monai_conformal.errors import InputError
from monai_conformal.inferers.outliers import IN_BUNDLE, OutlierModel, recorded_features
from monai_conformal.models import graphs, runtime
from monai_conformal.models.export import DependsOnValuesError, export
from monai_conformal.models.graphs import Graph, Signature, graph_key
from monai_conformal.models.model import Model
from monai_conformal.models.runtime import VARIABLE, Runtime
from monai_conformal.pipeline.infer.scorer import Dropout, Parallelism, Scorer
from monai_conformal.tasks import as_policy
from tests.mask_bundles import make_mask_bundle, mask_model
from tests.tiny_bundle import INFERENCE, SIZE, make_bundle

SHAPE = (1, 6)


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    torch.manual_seed(0)
    with torch.no_grad():
        yield tmp_path / "cache/monai-conformal/graphs"


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(runtime, "SECONDS_BEFORE_LOADING", 0)
    monkeypatch.setattr(runtime, "SECONDS_BEFORE_EXPORTING", 0)


@pytest.fixture
def exports(monkeypatch, at_once):
    """What was exported. A runtime's source is then the network to export, or a bundle as ever."""
    signatures = []

    def exported(source, signature, key):
        signatures.append(signature)
        if isinstance(source, runtime.Source):
            source = Model(source.root, "cpu", source.policy, source.classes).network
        export(source, signature, file := io.BytesIO())
        return SimpleNamespace(file=file, graph=partial(Graph, file))

    monkeypatch.setattr(runtime, "_Export", exported)
    monkeypatch.setattr(graphs, "distributions", list)  # which takes longer than these exports
    return signatures


class Network(torch.nn.Module):
    def __init__(self, before=lambda x: x, after=lambda x: x):
        super().__init__()
        torch.manual_seed(1)
        self.before, self.after, self.last = before, after, torch.nn.Linear(6, 3)
        self.eval()

    def forward(self, x):
        return self.after(self.last(self.before(x)))


def runtime_of(network, exported=None, gives_probabilities=False):
    return Runtime(network, "net", "fingerprint", exported or network, gives_probabilities)


def warmed(fast, shape=SHAPE):
    for _ in range(6):
        fast(torch.rand(shape))
    return fast


def test_a_bundle_is_exported_by_another_process_with_its_outlier_features(tmp_path, at_once, cache):
    root = make_bundle(tmp_path / "bundle")
    OutlierModel.fit(torch.rand(40, SIZE**2)).save(root / IN_BUNDLE)
    model, case = Model(root, "cpu"), torch.rand(1, 1, SIZE, SIZE)
    slow, _ = model.run(case), model.run(case)
    [shape] = model.runtime._shapes.values()
    assert shape.export.process.wait(200) == 0
    for _ in range(5):
        fast = model.run(case)
        torch.testing.assert_close(fast[:3], slow[:3], atol=1e-4, rtol=1e-5)
    assert model.runtime.passes == 5
    [file] = cache.iterdir()
    assert (file.stat().st_mode & 0o777, cache.stat().st_mode & 0o777) == (0o600, 0o700)
    again = Model(root, "cpu")
    assert torch.equal(again.run(case).logits, fast.logits)
    assert (again.runtime.passes, again.fingerprint) == (1, model.fingerprint)


def test_the_exporter_ends_when_its_parents_pipe_closes(tmp_path):
    root = make_bundle(tmp_path / "bundle")
    config = INFERENCE | {"imports": ["$import time"], "network": "$time.sleep(600)"}
    (root / "configs/inference.json").write_text(json.dumps(config))
    started = runtime._Export(runtime.Source(root, None, ()), Signature(SHAPE, False), "key")
    started.process.stdin.close()  # as the system does for a parent that is killed
    assert started.process.wait(200) == 2


def test_a_sliding_window_gives_the_same_scores(tmp_path, exports):
    model, volume = mask_model(make_mask_bundle(tmp_path / "bundle")), torch.rand(1, 1, 40, 40, 20)
    torch.testing.assert_close(model.run(volume).raw, model.inferer(volume, model.network), atol=1e-4, rtol=0)
    assert model.runtime.passes > 20
    assert exports == [Signature((1, 1, 16, 16, 8), False)]


def test_a_tiny_network_stays_on_torch(cache):
    fast = runtime_of(Network())
    for _ in range(300):
        fast(torch.rand(SHAPE))
    assert not fast.passes
    assert not cache.exists()


def caught(x):
    try:
        return x if x.max() < 2 else -x
    except RuntimeError:
        return x


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x if x.max() < 2 else -x,
        lambda x: x / x.max().item(),
        lambda x: x - x[x > 0.5].mean(),
        lambda x: x if torch.compiler.is_compiling() or x.max() < 2 else -x,
        caught,
    ],
)
def test_a_network_that_goes_by_its_inputs_values_is_not_exported(step):
    with pytest.raises(DependsOnValuesError):
        export(Network(step), Signature(SHAPE, False), io.BytesIO())


def test_a_failed_export_is_told_once(exports):
    network = Network(lambda x: torch.from_numpy(x.numpy() / x.numpy().max()))
    with pytest.warns(UserWarning, match="runs on PyTorch") as told:
        fast = warmed(runtime_of(network))
    assert sum("runs on PyTorch" in str(one.message) for one in told) == len(exports) == 1
    assert torch.equal(fast(case := torch.rand(SHAPE)), network(case))


def test_each_shape_has_its_own_graph_and_outputs_keep_their_structure(exports):
    network = Network(lambda x: x if len(x) == 1 else -x, lambda y: {"pred": y, "more": [y + 1]})
    fast = warmed(warmed(runtime_of(network)), (2, 6))
    for case in (torch.rand(SHAPE), torch.rand(2, 6)):
        torch.testing.assert_close(fast(case), network(case))
    assert (fast.passes, len(exports)) == (10, 2)


@pytest.mark.parametrize(
    ("after", "wrong", "is_softmax"),
    [
        (lambda y: y, lambda y: y + 2e-4, False),
        (lambda y: y, lambda y: y[:, :2], False),
        (lambda y: (40 * y).softmax(1), lambda y: (40 * y).softmax(1) + 1e-6, True),
    ],
)
def test_a_graph_that_differs_never_answers_and_is_not_kept(exports, cache, after, wrong, is_softmax):
    network = Network(after=after)
    fast = runtime_of(network, Network(after=wrong), is_softmax)
    with pytest.warns(UserWarning, match="differ from PyTorch's"):
        assert all(torch.equal(fast(case), network(case)) for case in torch.rand(6, *SHAPE))
    assert not list(cache.iterdir())


def test_features_that_differ_count_although_the_logits_agree(exports):
    network, wrong = Network(), Network(lambda x: x + 1e-3)
    wrong.last.bias -= 1e-3 * wrong.last.weight.sum(dim=1)
    fast, cases = runtime_of(network, wrong), torch.rand(5, *SHAPE)
    with recorded_features(network) as features, pytest.warns(UserWarning, match="differ"):
        [fast(case, features) for case in cases]
    assert torch.equal(torch.stack(features), cases)


def test_outlier_scores_that_differ_count_although_the_features_are_close(exports):
    network, wrong = Network(lambda x: x / 200), Network(lambda x: x / 200 + 9e-5)
    fast, cases = runtime_of(network, wrong), torch.rand(5, *SHAPE)
    outliers = OutlierModel.fit(torch.rand(100, 6) / 200)
    with recorded_features(network) as features, pytest.warns(UserWarning, match="differ"):
        [fast(case, features, outliers) for case in cases]
    assert torch.equal(torch.stack(features), cases / 200)


def test_one_of_many_features_may_differ_by_rounding_but_each_case_counts_alone():
    features = torch.rand(200, 10_000)
    rounded, wrong = features.clone(), features.clone()
    rounded[:, 0] += 3e-4
    wrong[0] += 2e-4
    assert runtime._features_agree(rounded, features)
    assert not runtime._features_agree(wrong, features)
    assert not runtime._features_agree(features, features * torch.nan)


def test_a_cached_graph_is_compared_again_at_first_and_now_and_then(exports, cache):
    network = Network()
    first = warmed(runtime_of(network))
    network.after, case = lambda y: y + 1, torch.rand(SHAPE)
    with pytest.warns(UserWarning, match="differ"):
        assert torch.equal(runtime_of(network)(case), network(case))
    assert len(exports) == 1
    assert not list(cache.iterdir())
    with pytest.warns(UserWarning, match="differ"):
        [first(case) for _ in range(100)]


def test_odd_inputs_and_training_layers_are_left_to_torch(exports):
    network = Network(torch.relu)
    fast = warmed(runtime_of(network))
    passes = fast.passes
    assert fast(torch.tensor([[torch.nan, 1, 2, 3, 4, 5]])).isnan().all()
    fast(torch.zeros(SHAPE))
    network.last.train()
    fast(torch.rand(SHAPE))
    assert fast.passes == passes > 0


def test_a_damaged_graph_is_exported_again(exports, cache):
    network = Network()
    warmed(runtime_of(network))
    [file] = cache.iterdir()
    file.write_bytes(file.read_bytes().replace(network.last.bias.numpy().tobytes(), bytes(12)))
    assert warmed(runtime_of(network)).passes
    assert warmed(runtime_of(network)).passes == 6
    assert len(exports) == 2


@pytest.mark.parametrize("fault", ["no folder", "open to all", "full"])
def test_an_unusable_cache_is_no_error(exports, cache, monkeypatch, fault):
    cache.parent.mkdir(parents=True)
    if fault == "no folder":
        cache.touch()
    elif fault == "open to all":
        cache.mkdir()
        cache.chmod(0o777)
    else:
        monkeypatch.setattr(graphs, "shutil", SimpleNamespace(copyfileobj=lambda *_: os.close(-1)))
    with warnings.catch_warnings(record=True) as told:
        assert warmed(runtime_of(Network())).passes == 4
    assert not any("PyTorch" in str(one.message) for one in told)
    assert not list(cache.parent.glob("*/*"))


def test_the_cache_keeps_the_newest(cache):
    for number in range(20):
        graphs.keep(str(number), io.BytesIO(b"graph"))
        os.utime(cache / f"{number}.graph", (number, number))
    assert sorted(int(file.stem) for file in cache.iterdir()) == [*range(4, 20)]


def test_the_key_covers_the_weights_the_shape_and_the_libraries(monkeypatch):
    network, signature = Network(), Signature(SHAPE, False)
    keys = [graph_key(network, "a", signature)]
    monkeypatch.setattr(graphs, "distributions", list)
    keys += [graph_key(network, name, signature) for name in ("a", "a+code")]
    keys += [graph_key(network, "a", other) for other in (Signature((2, 6), False), Signature(SHAPE, True))]
    network.last.bias += 1
    assert len({*keys, graph_key(network, "a", signature)}) == 6


def test_a_graph_has_torchs_threads_and_float32():
    export(Network(), Signature(SHAPE, False), file := io.BytesIO())
    compiled = Graph(file).compiled
    assert compiled.get_property("INFERENCE_NUM_THREADS") <= torch.get_num_threads()
    assert compiled.get_property("INFERENCE_PRECISION_HINT") == graphs.openvino().Type.f32


def test_the_telemetry_is_never_loaded():
    code = """import sys, types
for name in ("torch", "monai_conformal.fingerprints"):  # they only take time
    sys.modules[name] = types.SimpleNamespace(Tensor=None, nn=types.SimpleNamespace(Module=None), weight_digest=None)
from monai_conformal.models.graphs import openvino
print(openvino().tools.ovc.telemetry_utils.tm.__name__, [name for name in sys.modules if "openvino_telemetry." in name])
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert run.stdout.strip() == "openvino.tools.ovc.telemetry_stub []"


def test_what_stays_on_torch(tmp_path, monkeypatch):
    root = make_bundle(tmp_path / "bundle")
    for settings in ({"precision": "bfloat16"}, {"outputs": "sigmoid"}):
        assert Model(root, "cpu", as_policy({"alpha": 0.1, "model": settings})).runtime is None
    dropping = "$torch.nn.Sequential(@network_def, torch.nn.Dropout())"
    config = INFERENCE | {"imports": ["$import torch"], "network": dropping}
    (root / "configs/inference.json").write_text(json.dumps(config))
    weights = torch.load(root / "models/model.pt")
    torch.save({f"0.{name}": one for name, one in weights.items()}, root / "models/model.pt")
    assert (model := Model(root, "cpu")).runtime
    assert Scorer(model, None, Dropout(2), Parallelism()).model.runtime is None
    monkeypatch.setenv(VARIABLE, " Torch")
    assert Model(root, "cpu").runtime is None
    monkeypatch.setenv(VARIABLE, "off")
    with pytest.raises(InputError, match=f"{VARIABLE} is 'off'"):
        Model(root, "cpu")
