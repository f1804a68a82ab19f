from tools import op_table


def test_the_table_of_ops_is_current():
    assert op_table.PAGE.read_text() == op_table.current_page(), "run python tools/op_table.py"
