import pyte

from vecmask.display.scores import aligned


def test_wide_characters_keep_a_table_in_line():
    screen = pyte.Screen(20, 3)
    pyte.Stream(screen).feed("\r\n".join(aligned([["世界", "x"], ["abc", "x"]])))
    assert [screen.buffer[row][7].data for row in (0, 1)] == ["x", "x"]
