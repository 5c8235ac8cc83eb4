"""check_kernel on faults from public bug reports, and on their repairs."""

from functools import partial

import pytest
import ulpgate
from plain_kernels import get_finding, get_result, get_verdict_line

pytestmark = pytest.mark.libraries
REPORTS = pytest.importorskip("reported_kernels").REPORTS

# What the verdict's line must say of each fault.
EXPECTED_TEXTS = {
    "linear_fp16_epilogue": "rounded to fp16 first",
    "layer_norm_padding_in_variance": "the statistics are off",
    "group_norm_bf16_reduction_coefficient": "the statistics are off",
    "rms_norm_epsilon_after_rescaling": "right up to a factor",
    "softmax_unmasked_tile_padding": "the width is not a multiple of",
    "attention_fp16_output_accumulator": "large values",
    "attention_softcap_after_mask": "very negative scores",
    "silu_clamped_sigmoid": "for inputs from -3.39e+38",
    "rope_block_local_head_mask": "from token 1 on, at head 0-3",
    "wkv6_bf16_decay": "decay is rounded to bf16",
}


@pytest.mark.parametrize("report", REPORTS, ids=lambda report: report.name)
def test_the_fault_fails_and_its_repair_passes(report, tmp_path):
    def check(is_repaired):
        kernel = partial(report.kernel, is_repaired=is_repaired)
        options = {"dtype": report.dtype, "save_to": tmp_path, **report.options}
        return get_result(ulpgate.check_kernel, report.operator, kernel, *report.make_examples(), **options)

    assert check(is_repaired=True)
    result = check(is_repaired=False)
    assert get_finding(result)["verdict"] == "wrong"
    assert EXPECTED_TEXTS[report.name] in get_verdict_line(result)
