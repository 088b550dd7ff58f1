import dataclasses

import jax
import numpy as np
import optax
import pytest
import toy
from numpy.testing import assert_allclose, assert_array_equal

import jaxdrop as jd
from jaxdrop.store.formats import load_manifest
from jaxdrop.sweeps import devices


def kernel(results, **which):
    return results.run(**which).params["layer_0"]["kernel"]


def test_a_seed_is_the_same_alone_in_chunks_beside_divergence_on_devices_and_in_shards(
    tmp_path, python
):
    recipe = toy.build(toy.data(), 0.1)
    state, history = jd.train(
        jd.init_state(jax.random.key(5), recipe), recipe, toy.data(), epochs=4
    )
    script = """
import sys, jax, toy
from jaxdrop.sweeps.program import Program
place = Program.place
def noting(self, tree, spec):
    print(self.mesh.size)
    return place(self, tree, spec)
Program.place = noting
toy.sweep(sys.argv[1], seeds=7)
"""
    used = python(script, tmp_path / "devices", JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu").stdout
    assert set(used.split()) == {"4"}
    for share in (1, 2, 3):
        toy.sweep(tmp_path / "shards", seeds=7, shard=(share, 3))
    studies = [
        toy.sweep(None, [0.1], seeds=[5]),
        toy.sweep(None, seeds=7, max_parallel=4),
        toy.sweep(None, [1e38, 0.1], seeds=[4, 5]),
        jd.load_results(tmp_path / "devices"),
        jd.load_results(tmp_path / "shards"),
    ]
    for results in studies:
        run = results.run(learning_rate=0.1, seed=5)
        assert_allclose(
            run.params["layer_0"]["kernel"], state.params["layer_0"]["kernel"], atol=1e-5
        )
        assert_allclose(run.history["test_loss"], history["test_loss"], atol=1e-5)
        assert_allclose(run.predictions, jd.predict(state, recipe, toy.data().test.x), atol=1e-5)
        assert run.step == 24
    assert len(studies[3].runs) == len(studies[4].runs) == 14
    neighbour = kernel(studies[1], learning_rate=0.1, seed=6)
    assert not np.allclose(neighbour, state.params["layer_0"]["kernel"], atol=1e-3)


@pytest.mark.parametrize(
    ("rates", "keeps", "most"), [([0.01, 0.03, 0.1, 0.3], [0.5, 0.8, 1], 5), ([0.1], [0.5], 3)]
)
def test_a_grid_in_ragged_chunks_compiles_once(compilations, rates, keeps, most):
    points = jd.grid(learning_rate=rates, keep=keeps)
    results = jd.sweep(toy.build, points, toy.data(), seeds=7, epochs=1, max_parallel=most)
    assert sum("advance" in name for name in compilations) == 1
    assert max(len(chunk.runs) for chunk in load_manifest(results.workdir).chunks) <= most
    assert results.to_dataframe()["train_loss"].nunique() == 7 * len(points)


def test_a_diverged_run_is_marked_with_its_epoch_and_changes_no_neighbour():
    def build(data, blow_up):
        def rate(step):
            return jax.numpy.where(step == 14, blow_up, 0.1)

        return dataclasses.replace(toy.build(data), optimizer=jd.momentum(rate))

    calm, wild = (
        jd.sweep(build, jd.grid(blow_up=rates), toy.data(), seeds=1, epochs=8, eval_every=8)
        for rates in ([0.1, 0.2, 0.3], [0.1, 1e6, 3e38])
    )
    rows = wild.to_dataframe()[["epoch", "status"]].to_numpy().tolist()
    assert rows == [[8, "ok"], [3, "diverged"], [3, "diverged"]]
    assert_array_equal(kernel(wild, blow_up=0.1), kernel(calm, blow_up=0.1))
    assert np.isnan(kernel(wild, blow_up=1e6)).all()


def test_an_impossible_traced_keep_cannot_pass_for_a_result():
    results = jd.sweep(toy.build, jd.grid(keep=[0.5, 1.5]), toy.data(), seeds=1, epochs=1)
    assert [run.status for run in results.runs] == ["ok", "diverged"]


def test_reserved_settings_static_floats_and_the_callback():
    seen, rows = set(), []

    def build(data, epochs, keep, rate):
        seen.add((len(data.train.x), epochs, str(keep), isinstance(rate, jax.core.Tracer)))
        return dataclasses.replace(toy.build(data, rate), noise=jd.fixed_count(keep))

    points = [{"arm": "a", "keep": 0.5, "rate": 1, "train_size": 20, "epochs": 3}]
    points.append({"arm": "b", "keep": 0.75, "rate": 0.5})
    options = {"seeds": 1, "epochs": 1, "eval_every": 2, "callback": rows.extend}
    with pytest.raises(jd.InputError, match="static"):
        jd.sweep(build, points, toy.data(), **options)
    seen.clear()
    results = jd.sweep(build, points, toy.data(), static=["keep"], **options)
    assert seen == {(20, 3, "0.5", True), (60, 1, "0.75", True)}
    assert [run.step for run in results.runs] == [6, 6]
    assert [(row["arm"], row["epoch"]) for row in rows] == [("a", 2), ("a", 3), ("b", 1)]
    assert [row["test_loss"] for row in rows] == results.to_dataframe()["test_loss"].tolist()


def test_a_masked_run_that_can_freeze_nothing_warns():
    def build(data):
        rule = jd.freeze_dropped(optax.sgd(0.1))
        return dataclasses.replace(toy.build(data), optimizer=rule)

    with pytest.warns(UserWarning, match="--mask_per=batch"):
        jd.sweep(build, [{}], toy.data(), seeds=1, epochs=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seeds": 10**9}, "past the limit"),
        ({"seeds": [1, 1]}, "without repeats"),
        ({"epochs": 2**30}, "steps in a run"),
        ({"points": [{"seed": 1}]}, "column of the results"),
        ({"points": [{"keep": float("nan")}]}, "finite"),
        ({"points": [{"keep": 1}, {"keep": 1.0}]}, "twice"),
        ({"points": [{"kep": 0.5}]}, "kep"),
        ({"points": [{"train_size": 61}]}, "at most"),
        ({"shard": (0, 3)}, "1/N to N/N"),
        (
            {
                "build": lambda d: jd.Recipe(
                    model=jd.mlp((4, *[65_536] * 40, 3)), optimizer=jd.momentum(1)
                )
            },
            "memory",
        ),
    ],
)
def test_a_bad_sweep_is_refused_before_compiling_or_writing(
    tmp_path, compilations, changes, message
):
    arguments = {"build": toy.build, "points": [{}], "data": toy.data(), "seeds": 1, "epochs": 1}
    with pytest.raises(jd.InputError, match=message):
        jd.sweep(**arguments | changes, workdir=tmp_path / "out")
    assert not any("advance" in name for name in compilations)
    assert not (tmp_path / "out").exists()


def noise_of(sample):
    return jd.Noise(sample=sample, mean=lambda sites: (1.0,))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"noise": noise_of(lambda key, sites, batch: np.ones((batch, 1)))}, "single mask"),
        ({"noise": noise_of(lambda key, sites, batch: ())}, "one a site"),
        ({"noise": noise_of(lambda key, sites, batch: [np.ones((4, batch))])}, "broadcasting"),
        ({"noise": jd.bernoulli}, "Give a Noise"),
        ({"noise": 0.5}, "Give a Noise"),
        ({"optimizer": jd.momentum}, "Call it"),
        ({"model": jd.softmax(5, 3)}, "takes 5 features"),
    ],
)
def test_a_recipe_with_a_wrong_part_is_refused(parts, message):
    def build(data):
        return jd.Recipe(**{"model": jd.softmax(4, 3), "optimizer": jd.momentum(0.1)} | parts)

    with pytest.raises(jd.InputError, match=message):
        jd.sweep(build, [{}], toy.data(), seeds=1, epochs=1)


def test_the_chunk_size_follows_from_the_compilers_memory_analysis(monkeypatch):
    first = jax.local_devices()[:1]
    monkeypatch.setattr(jax, "local_devices", lambda: first)
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    free = toy.program(toy.plan(None, [{"learning_rate": 0.1}], seeds=12)).memory
    monkeypatch.setattr(devices, "free_memory", lambda: free)
    results = toy.sweep(None, [0.1], seeds=12)
    (height,) = {chunk.height for chunk in load_manifest(results.workdir).chunks}
    assert 1 < height < 12
    assert toy.program(toy.plan(None, [{"learning_rate": 0.1}], seeds=height)).memory < free


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used"),
    [
        ("0::/job/task", "job", "memory.max", "anon"),
        ("4:memory:/job/task", "memory/job", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_containers_limit_bounds_the_free_memory(
    tmp_path, monkeypatch, line, folder, limit, used
):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / limit).write_text("5000\n")
    (tmp_path / folder / "memory.stat").write_text(f"file 3000\n{used} 1000\n")
    (tmp_path / "own").write_text(f"1:cpu:/\n{line}\n")
    monkeypatch.setattr(devices, "_CGROUPS", tmp_path)
    monkeypatch.setattr(devices, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    assert devices.free_memory() == 4000 // jax.local_device_count()


@pytest.mark.parametrize("fast", [False, True])
def test_the_sweeps_programs_lower_for_cuda_without_the_data_inside(digits, fast):
    def build(data, learning_rate):
        return jd.Recipe(
            model=jd.mlp((64, 32, 32, 10)),
            noise=jd.fixed_count(0.5) if fast else jd.bernoulli(0.5),
            optimizer=jd.freeze_dropped(jd.momentum(learning_rate)),
            **({"step": jd.submatrix_step} if fast else {}),
        )

    points = jd.grid(learning_rate=[0.1, 0.2])
    with jax.default_matmul_precision(None):  # As for users, whose GPU would then round products.
        program = toy.program(toy.plan(None, points, build=build, dataset=digits, seeds=3))
    for name in program.family.functions:
        function, shapes = program.jitted(name)
        exported = jax.export.export(function, platforms=["cuda"])(*shapes)
        assert len(exported.mlir_module_serialized) < digits.train.x.nbytes / 2
        products = [line for line in exported.mlir_module().splitlines() if ".dot_general" in line]
        assert products
        assert all("[HIGHEST, HIGHEST]" in product for product in products)


@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_mode_reaches_the_compiler_and_is_recorded(monkeypatch, deterministic):
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda _, options: options)
    plan = toy.plan(None, deterministic=deterministic)
    options = toy.program(plan).compiled("advance") or {}
    assert options.get("xla_gpu_deterministic_ops", False) is deterministic
    assert plan.manifest.deterministic is deterministic


def test_new_data_of_the_same_shape_has_the_same_program_and_a_changed_constant_does_not():
    """JAX's cache knows a program by its text."""

    def text(decay, seed):
        def build(data):
            return dataclasses.replace(toy.build(data), optimizer=jd.momentum(0.1, decay))

        plan = toy.plan(None, build=build, dataset=toy.data(seed))
        return toy.program(plan).lowered("advance").as_text()

    assert text(0.61, 0) == text(0.61, 1) != text(0.62, 1)
