"""Maps of the codes that are fitted after training, and then belong to `encode` and `decode`."""

from groupdis.maps.chain import CodeMap, CodeMaps, Fitting
from groupdis.maps.flow import Flow
from groupdis.maps.mask import Mask
from groupdis.maps.narrowing import Narrowing
from groupdis.maps.snap import Snap

__all__ = ["CodeMap", "CodeMaps", "Fitting", "Flow", "Mask", "Narrowing", "Snap"]
