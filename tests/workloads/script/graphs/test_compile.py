"""Most cases use the backend aot_eager, which traces as Inductor does and takes a fraction of its time."""

import io

import fake_script_graphs
import pytest
import torch
from script_loops import Net, conv_net, gradient_penalty, logits_and_loss, reading_inner_gradients, squared, train
from torch import nn

from windtunnel.speedups.compile import compilation_so_far
from windtunnel.speedups.model_state.guard import substituting
from windtunnel.speedups.model_state.search import Search
from windtunnel.workloads.script.injected.switches import compile as compile_switch

pytestmark = pytest.mark.slow
IMAGES = (4, 3, 6, 6)


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.fixture
def backend(monkeypatch):
    """Counts the calls of compiled graphs, and multiplies their first output by `error`."""
    from torch._dynamo.backends.debugging import aot_eager

    def counting(graph, inputs, **_):
        compiled = aot_eager(graph, inputs)

        def run(*args):
            counting.calls += 1
            first, *others = compiled(*args)
            return first * counting.error, *others

        return run

    counting.calls, counting.error = 0, 1.0
    monkeypatch.setattr(compile_switch, "BACKEND", counting)
    return counting


def test_it_trains_as_eager_and_what_the_script_saves_is_plain(backend, same_as_eager, run_with):
    saved = io.BytesIO()

    def script():
        model = conv_net()
        values = train(model, "cpu", shape=IMAGES)
        before = backend.calls
        with torch.no_grad():
            evaluated = model.eval()(torch.ones(IMAGES))
        assert backend.calls == before
        torch.save(model, saved)
        return values, evaluated

    run = same_as_eager(script, compile=True)
    assert run.results["compile"].detail == "Sequential: compiled graphs: 1, graph breaks: 0"
    assert backend.calls == 1 + 8  # the check, and each step
    assert b"windtunnel" not in saved.getvalue() and b"_orig_mod" not in saved.getvalue()


def test_wrong_compiled_code_is_dropped(backend, same_as_eager):
    backend.error = 1.5
    result = same_as_eager(lambda: train(Net(), "cpu"), compile=True).results["compile"]
    assert not result.acted and "output 1 is off by 50.0%" in result.detail


def test_a_compiler_that_fails_is_dropped(monkeypatch, same_as_eager):
    def failing(graph, inputs):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(compile_switch, "BACKEND", failing)
    result = same_as_eager(lambda: train(Net(), "cpu"), compile=True).results["compile"]
    assert not result.acted and "no C compiler" in result.detail


@pytest.mark.parametrize(
    ("sizes", "graphs"),
    [([9] * 9 + [2], 1), ([9, 5], 2), (list(range(40, 2, -1)), 2)],
    ids=["short last batch", "two shapes", "many shapes"],
)
def test_only_frequent_shapes_are_compiled(backend, same_as_eager, sizes, graphs):
    def loss_of(model, batch, step):
        return squared(model, batch[: sizes[step % len(sizes)]], step)

    before = compilation_so_far().graphs
    same_as_eager(lambda: train(Net(), "cpu", loss_of, steps=110, shape=(40, 4)), compile=True)
    assert compilation_so_far().graphs - before == graphs


def test_a_graphs_replays_count_against_a_short_last_batch(backend, same_as_eager, monkeypatch):
    def loss_of(model, batch, step):
        return squared(model, batch[: 2 if step % 20 == 19 else 6], step)

    fake_script_graphs.install(monkeypatch.setattr)
    before = compilation_so_far().graphs
    run = same_as_eager(lambda: train(Net(), "cpu", loss_of, steps=110), compile=True, cuda_graph=True)
    assert run.replays == 110 - 5 - 2 and compilation_so_far().graphs - before == 1


def test_the_aliases_that_a_capture_gives_the_weights_need_no_compilation(backend, run_with):
    def script():
        model = Net()
        train(model, "cpu", steps=2)
        before = compilation_so_far().graphs, backend.calls
        with substituting(Search(model), {id(weight): nn.Parameter(weight.data) for weight in model.parameters()}):
            model(torch.ones(6, 4)).sum().backward()
        return compilation_so_far().graphs - before[0], backend.calls - before[1]

    assert run_with(script, compile=True).values == (0, 1)


@pytest.mark.parametrize("way", ["hook", "grad"])
def test_a_script_that_reads_the_gradient_of_its_logits_stays_eager(backend, same_as_eager, way):
    run = same_as_eager(lambda: train(Net(logits_and_loss), "cpu", reading_inner_gradients(way)), compile=True)
    assert "gradient of an intermediate tensor" in run.results["compile"].detail


def with_extra_head(model, features):
    logits = model.plain(features)
    return logits, logits.square().mean(), model.head(logits)


def leaving_out_the_head():
    return train(Net(with_extra_head, head=nn.Linear(4, 1)), "cpu", lambda model, batch, step: model(batch)[1])


def test_the_weights_of_an_output_that_the_loss_leaves_out_do_not_decay(backend, same_as_eager):
    assert "leaves out an output" in same_as_eager(leaving_out_the_head, compile=True).results["compile"].detail


def test_nor_do_they_in_a_graph_around_compiled_code(same_as_eager, monkeypatch):
    """Dynamo compiles nothing under the fake, so this links each output to all weights as compiled code does."""

    def linked(outputs):
        return tuple(output + 0 * sum(other.sum() for other in outputs) for output in outputs)

    monkeypatch.setattr(compile_switch, "_compiled", lambda inner, dynamic: lambda batch: linked(inner(batch)))
    fake_script_graphs.install(monkeypatch.setattr)
    assert same_as_eager(leaving_out_the_head, compile=True, cuda_graph=True).replays == 6


@pytest.mark.parametrize("first_step", [0, 3])
def test_a_gradient_penalty_gets_eager_gradients(backend, same_as_eager, first_step):
    def loss_of(model, batch, step):
        return squared(model, batch.requires_grad_(), step) if step < first_step else gradient_penalty(model, batch)

    def script():
        first = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 8))
        return train(nn.Sequential(first, nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 1)), "cpu", loss_of)

    result = same_as_eager(script, tolerance=1e-3, compile=True).results["compile"]
    assert result.acted and "create_graph=True" in result.detail


def test_retain_graph_an_extra_loss_a_graph_break_and_a_changed_attribute(backend, same_as_eager):
    def body(model, features):
        hidden = nn.functional.layer_norm(model.first(features), (8,))
        model.extra = hidden.abs().mean()
        torch._dynamo.graph_break()
        return model.last(hidden) * model.scale

    def loss_of(model, batch, step):
        model.scale = 1.0 if step < 4 else 0.5
        output = model(batch).add_(1)
        output.mean().backward(retain_graph=True)
        return output.square().mean() + model.extra

    result = same_as_eager(lambda: train(Net(body), "cpu", loss_of), compile=True).results["compile"]
    assert result.acted and not result.dropped, result.detail


def test_a_model_that_counts_its_calls_is_not_compiled_for_each(backend, same_as_eager):
    def counts(model, features):
        model.count += 1
        return model.plain(features) / model.count

    result = same_as_eager(lambda: train(Net(counts, count=0), "cpu"), compile=True).results["compile"]
    assert backend.calls == 0 and "each pass changes model.count" in result.detail


def test_a_script_that_compiles_is_left_alone(backend, same_as_eager):
    run = same_as_eager(lambda: train(torch.compile(Net(), backend="eager"), "cpu"), compile=True)
    assert backend.calls == 0 and run.results["compile"].detail == "the script already compiles its model"


def test_inside_our_autocast(backend, same_as_eager):
    run = same_as_eager(lambda: train(Net(), "cpu"), 0.02, {"amp": "bf16"}, amp="bf16", compile=True)
    assert backend.calls == 1 + 8 and all(result.acted for result in run.results.values())


def with_dropout(model, features):
    return model.last(nn.functional.dropout(model.first(features).tanh(), 0.3))


def test_inductor_draws_eagers_dropout_masks(same_as_eager):
    result = same_as_eager(lambda: train(Net(with_dropout), "cpu"), compile=True).results["compile"]
    assert result.acted and not result.dropped, result.detail


@pytest.mark.gpu
def test_inductors_kernels_inside_a_cuda_graph(same_as_eager):
    def loss_of(model, batch, step):
        # An input that began to need gradients would get a compilation of its own, and miss the graph.
        return squared(model, batch.requires_grad_(), step) if step < 6 else gradient_penalty(model, batch)

    before = compilation_so_far().graphs
    run = same_as_eager(lambda: train(Net(with_dropout), "cuda", loss_of), 1e-3, compile=True, cuda_graph=True)
    assert run.results["compile"].acted and run.replays == 5, run.results
    assert compilation_so_far().graphs - before == 1
