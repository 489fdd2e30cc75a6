import re

import pytest

from tests.contract.cases import CASES, Case

# Triton's interpreter takes most of a second for a call, so only these of its tests are not `slow`.
ALWAYS_INTERPRETED = re.compile(
    r"test_matches_the_definition.*-(plain-labels-bfloat16|all-.*-float32|none-labels-float16)"
    r"|test_logits_and_their_backward.*tree-float32"
    r"|test_ancestor_labels_match.*tree-options.*float32"
)


@pytest.fixture(params=CASES)
def case(request):
    return request.param.require()


def pytest_itemcollected(item):
    case = getattr(getattr(item, "callspec", None), "params", {}).get("case")
    if isinstance(case, Case) and case.is_interpreted and not ALWAYS_INTERPRETED.match(item.name):
        item.add_marker(pytest.mark.slow)
