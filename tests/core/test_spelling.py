"""An option in a message, as the shell and as Python take it."""

import pytest

from airflow_plugin.core.base.wording import option, spelt_for_python, spelt_for_the_shell, switch


@pytest.mark.parametrize(
    ("written", "in_python"),
    [
        (option("mode", "int16"), '`mode="int16"`'),
        (option("label_offset", -1), "`label_offset=-1`"),
        (option("label_map", "1=15,*=0"), '`label_map="1=15,*=0"`'),
        (option("keep_float", "it's a `layer`"), """`keep_float="it's a `layer`"`"""),
        (switch("repair"), "`repair=True`"),
        ("`quantgate prune --dry-run`", "`quantgate prune --dry-run`"),
    ],
)
def test_an_option_becomes_a_keyword(written, in_python):
    assert spelt_for_python({"steps": [f"Add {written}.", 1]}) == {"steps": [f"Add {in_python}.", 1]}


def test_only_a_bare_name_becomes_a_flag():
    untouched = '"label_map", a/label_map, label_map.txt, `--ignore label_map` and model'
    assert spelt_for_the_shell(f"set label_map. {untouched}", {"label_map", "model"}) == f"set --label-map. {untouched}"
