from tests.contract.value_checks import *  # noqa: F403
