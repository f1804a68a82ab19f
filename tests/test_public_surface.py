from pathlib import Path

from tools.public_surface import lines


def test_the_api_and_the_flags_are_as_released():
    """A pinned line may gain an optional last parameter, and must not otherwise change or go."""
    pinned = Path(__file__).with_name("public_surface.txt").read_text().splitlines()
    assert list(lines()) == pinned
