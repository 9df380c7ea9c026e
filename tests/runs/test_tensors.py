import torch

from stoker.runs.tensors import HostTensors, StoredTensors


def test_borrowed_tensors_are_not_copied_unless_they_overlap_or_are_strided(tmp_path):
    whole, other = torch.arange(12.0).view(3, 4), torch.arange(6.0).view(2, 3)
    named = {"whole": whole, "tied": whole, "row": whole[1], "turned": other.T, "empty": torch.empty(0)}
    borrowed = HostTensors.of(named, borrow=True)
    assert borrowed.tensors["whole"].data_ptr() == whole.data_ptr()
    assert HostTensors.of(named).tensors["whole"].data_ptr() != whole.data_ptr()
    borrowed.write(tmp_path / "weights")
    torch.testing.assert_close(dict(StoredTensors([tmp_path / "weights"])), named, rtol=0, atol=0)
