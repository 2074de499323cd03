"""Trainers under `ettprobe run`: each step has its closed form, and nothing else changes."""

import pytest
from flops import flop_runs

EAGER = """
    mlp frozen_trunk lora conv conv_groups4 conv_depthwise conv_transposed conv_transposed_g4
    sdpa sdpa_causal sdpa_gqa sdpa_dropout mha_weights mha encoder_layer frozen_encoder flex_forward
    lstm gru einsum_bmm mv dot addmv addbmm addmm_inplace moe_loop moe_grouped_mm
    ckpt_reentrant ckpt_nonreentrant ckpt_early_stop ckpt_selective grad_accum grad_penalty muon
    checkpointed_attention evaluated batch_drawn_before_backward rounds_differently_under_modes
    beside_torchs_counter with_loader_workers branches sparse_matmul
    custom_op_of_matmuls custom_op_unknown custom_op_registered custom_op_registered_with_torch
    custom_op_with_bad_formula formula_for_a_light_op
""".split()  # noqa: SIM905
CHANGING = """
    varied_lengths varied_everything varied_without_embedding varied_images short_last_batch
    growing_lengths growing_accumulation unfrozen layer_drop
""".split()  # noqa: SIM905
COMPILED = """
    aot_blocks compiled_muon flex_causal flex_window flex_documents mlp@eager
    conv_transposed_g4@aot_eager moe_grouped_mm@aot_eager ckpt_selective@aot_eager
    checkpointed_attention@aot_eager dynamic_shapes@aot_eager graph_break@aot_eager
    nested_regions@aot_eager branches@aot_eager sized_by_the_data@aot_eager
    custom_op_of_matmuls@aot_eager custom_op_unknown@aot_eager
    custom_op_registered_with_torch@aot_eager inductor_blocks_checkpointed
""".split()  # noqa: SIM905
MODELS = ["hf_gpt2", "hf_llama", "hf_bert", "hf_t5", "hf_vit", "hf_mixtral"]
HUGGING_FACE = [*MODELS, "hf_t5_varied", *(f"{model}@aot_eager" for model in MODELS)]
ALL = EAGER + CHANGING + COMPILED + HUGGING_FACE
CACHED = "inductor_blocks"  # the same blocks as an earlier case compiled
# Run only with the probe. With a fake process group, weights are whatever was in memory.
ONCE = [CACHED, "compiled_autograd", "dtensor_tp2", "fsdp2"]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """With no vector instructions, whose trials and headers take longer than the kernels."""
    folder = tmp_path_factory.mktemp("inductor")
    return {"TORCHINDUCTOR_CACHE_DIR": folder, "TORCHINDUCTOR_VEC_ISA_OK": 0}


@pytest.fixture(scope="module")
def probed(tmp_path_factory, cache):
    return flop_runs.train(tmp_path_factory.mktemp("probed"), ALL + ONCE, **cache)


@pytest.fixture(scope="module")
def plain(tmp_path_factory, cache, probed):
    return flop_runs.train(tmp_path_factory.mktemp("plain"), ALL, probe=False, **cache)


def outcome(outcomes, label):
    assert "error" not in outcomes[label], outcomes[label]["error"]
    return outcomes[label]


@pytest.mark.parametrize("label", EAGER + CHANGING + COMPILED + ONCE)
def test_each_step_equals_the_closed_form(probed, label):
    truth = outcome(probed, label)
    counted, steps = truth["counted"], len(truth["model"])
    assert counted.each("flops/model") == truth["model"]
    for use in ("recompute", "optimizer", "masked"):
        assert truth[use] is None or counted.each(f"flops/{use}") == [truth[use]] * steps
    assert counted.uncounted == truth["uncounted"]
    assert counted.parameters == [truth["parameters"]]


@pytest.mark.parametrize("label", HUGGING_FACE)
def test_hugging_face_models_are_within_half_a_percent(probed, label):
    truth = outcome(probed, label)
    assert truth["counted"].each("flops/model") == pytest.approx(truth["model"], rel=0.005)
    assert not truth["counted"].uncounted


@pytest.mark.parametrize("label", ALL)
def test_weights_random_state_and_compiles_are_unchanged(probed, plain, label):
    for aspect in ("state", "compiles"):
        assert outcome(probed, label)[aspect] == outcome(plain, label)[aspect]


def test_the_compile_cache_serves_runs_with_and_without_the_probe(probed, plain):
    first = "inductor_blocks_checkpointed"
    assert not outcome(probed, first)["cache_hits"]
    assert outcome(probed, CACHED)["cache_hits"]
    assert outcome(plain, first)["cache_hits"]


def test_only_predicted_steps_are_marked_as_estimated(probed):
    for label in ("mlp", "aot_blocks", "dynamic_shapes@aot_eager", "flex_window"):
        assert not any(outcome(probed, label)["counted"].each("estimated"))
    assert sum(outcome(probed, "varied_lengths")["counted"].each("estimated")) > 50
    assert all(outcome(probed, "flex_documents")["counted"].each("estimated"))


@pytest.mark.parametrize("label", CHANGING)
def test_few_steps_are_slowed(probed, label):
    assert sum(outcome(probed, label)["counted"].each("slowed")) <= 25


def test_counts_are_named_by_precision_and_family(probed):
    def names(label):
        step = outcome(probed, label)["counted"].steps[-1]
        return {name.removeprefix("flops/") for name in step if name.startswith("flops/")}

    assert names("moe_grouped_mm") == names("moe_grouped_mm@aot_eager") == {"model/bf16/matmul"}
    assert names("conv") == {"model/fp32/conv"}
    assert names("sdpa_causal") == {"model/fp32/attention", "masked/fp32/attention"}
    assert names("custom_op_registered") == {"model/fp32/matmul", "model/fp32/custom"}
