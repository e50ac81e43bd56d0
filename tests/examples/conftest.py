import sys

from tests.support.drivers import ROOT

# The example's modules import each other by their bare names, as scripts in one folder do.
sys.path.append(str(ROOT / "examples" / "char_rnn"))
