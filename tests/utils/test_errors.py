import pytest

import torchsparse_ext as tsx
from tests import models


@pytest.mark.parametrize("begin", [tsx.compress, tsx.Compressor])
def test_a_warning_points_at_the_users_line_however_deep_it_arose(begin):
    with pytest.warns(UserWarning, match="matches no layer") as caught:
        begin(models.mlp(), tsx.Prune("0", 0.5, exclude="nothing"))
    assert caught[0].filename == __file__
