import pytest

from laplace_serve.service.jobs.manager import HeldFiles
from laplace_serve.service.jobs.store import Store


@pytest.mark.parametrize("lose", [lambda file: file.unlink(), lambda file: file.write_bytes(b"")])
def test_a_deleted_or_emptied_store_is_lost(tmp_path, lose):
    store = Store(tmp_path)
    (tmp_path / "lock").touch()
    held = HeldFiles(tmp_path / "lock", store.table_file)
    store.table.delete("none")
    assert held.are_in_place()
    lose(store.table_file)
    assert not held.are_in_place()
    store.table.close()
