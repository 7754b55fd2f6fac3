from collections import Counter

import pytest

from nnconvert._cli.app import COMMANDS
from nnconvert._cli.help_panels import panels_by_flag
from tests.generators.command_reference import commands

MOST_FLAGS_IN_A_PANEL = 14


@pytest.mark.parametrize("name", COMMANDS)
def test_flags_come_in_panels_of_a_readable_size(name):
    options = [option for option in commands()[name].params if option.param_type_name == "option"]
    panels = {option.opts[0]: option.rich_help_panel for option in options}
    assert panels_by_flag(name).items() <= panels.items()
    assert max(Counter(panels.values()).values()) <= MOST_FLAGS_IN_A_PANEL
