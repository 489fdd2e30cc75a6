import warnings

import pytest

import haframe_fast as hf


@pytest.fixture
def read(tmp_path):
    """Read text or bytes as a file whose name says nothing. A warning fails unless `warns` expects it."""

    def read(content, warns=None, **options):
        path = tmp_path / "taxonomy"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with pytest.warns(hf.TaxonomyWarning, match=warns) if warns else warnings.catch_warnings():
            if not warns:
                warnings.simplefilter("error")
            return hf.Taxonomy.read(path, **options)

    return read
