"""Parsing of tissue class and spatial normalization from SPM, CAT12 and FSL file names.

Each step of SPM or CAT12 prepends to its input's name, so a tissue map is named::

    <later steps> <c or p> <class> <earlier steps> <scan>      s8 mwmw p 1 r sub-01_T1w.nii

`c` is SPM's and `p` is CAT12's. The classes are 1 grey matter, 2 white matter and 3 CSF; higher
ones are other tissues, and CAT12's 0 is a label image. The steps are `w` warped, `m` or `m0`
modulated (before segmentation, bias-corrected), `s` smoothed with an optional FWHM, `r` resliced
or rigidly or affinely aligned, and `avg_` a subject's longitudinal average. Only `w` normalises.
"""

import re
from typing import NamedTuple

_STEP = r"(?:s(?:\d+(?:\.\d+)?(?:mm)?)?_?|m0?|w|r)"
_TISSUE_PREFIX = re.compile(rf"(?P<later_steps>{_STEP}*+)[cp](?P<tissue_class>[0-7])")
_EARLIER_STEPS = r"(?:avg_|sanlm_|[mnrsw])*"
_ANATOMICAL_SCAN = re.compile(
    r"(?=[a-z]).*(t[12]|anat|mp2?_?rage|struc|spgr|highres|_affine|_rigid)", re.IGNORECASE
)
# A warped bias-corrected scan, and the scalar momentum of SPM's Shoot.
_OTHER_NORMALIZED_PREFIX = re.compile(rf"{_STEP}*?(?:wm|a_)")
_FSL_NORMALIZED_TISSUE = re.compile(r"GM_mod|GM_to_template_GM(?!_warp)")
_FSL_NATIVE_TISSUE = re.compile(r"_struc_GM\.")

_IDENTIFYING_ENTITY = re.compile(r"(?:sub|ses|run|acq|rec|space|tpl|cohort|res)-[A-Za-z0-9+]+")
_TISSUE_WORD = re.compile(r"gm[vd]?|csf|vbm|pve|gr[ae]y(matter)?|white(matter)?|tissue")
# `wm` alone may be a working-memory contrast.
_WHITE_MATTER_WORD = re.compile(r"wm[vd]?")
_TISSUE_QUALIFIER = re.compile(r"mod(ulated)?|prob(ability|seg)?|density|vol(ume)?|seg|label")
_NEUTRAL_WORD = re.compile(
    r"s|mm|fwhm|smooth(ed)?|w|t|mni|warped|norm(ali[sz]ed)?|std|matter|maps?|desc|sub|nii|gz|img|hdr"
)


class Segmentation(NamedTuple):
    """What a segmentation tool's file name declares. A label image is not a tissue map."""

    is_tissue: bool
    is_normalized: bool


def parse_segmentation_name(file_name: str, subject: str) -> Segmentation | None:
    """Parse the name of an output of SPM Segment, CAT12 or FSL-VBM.

    Parameters
    ----------
    file_name
        The name without directories.
    subject
        The subject's label. It tells `p1<subject>.nii` from the file of a subject called `p101`.

    Returns
    -------
    Segmentation or None
        None for any other name.
    """
    if _FSL_NORMALIZED_TISSUE.search(file_name):
        return Segmentation(is_tissue=True, is_normalized=True)
    prefix = _TISSUE_PREFIX.match(file_name)
    if prefix is None:
        is_native_tissue = _FSL_NATIVE_TISSUE.search(file_name)
        return Segmentation(is_tissue=True, is_normalized=False) if is_native_tissue else None
    is_tissue = prefix["tissue_class"] != "0"
    if "w" in prefix["later_steps"]:
        return Segmentation(is_tissue, is_normalized=True)

    # Without a w, the prefix is short enough to be a subject's or a contrast's name by chance.
    label = subject.removeprefix("sub-")
    scan_name = file_name[prefix.end() :]
    is_zero_padding = not is_tissue and scan_name[:1].isdecimal()
    if is_zero_padding or (label[:1].isalpha() and file_name.startswith(label)):
        return None
    pattern = rf"({_EARLIER_STEPS})(?:sub-|{re.escape(label)}(?!\d))"
    before_subject = re.match(pattern, scan_name)
    if before_subject:
        return Segmentation(is_tissue, is_normalized="w" in before_subject[1])
    if _ANATOMICAL_SCAN.match(scan_name):
        return Segmentation(is_tissue, is_normalized=scan_name.startswith("w"))
    return None


def is_normalized_prefix(prefix: str) -> bool:
    """Return whether `prefix` marks a normalised image of SPM or CAT12 other than a tissue map.

    Parameters
    ----------
    prefix
        The part of the file name before `sub-`, such as `wm` or `s8a_`.
    """
    return bool(_OTHER_NORMALIZED_PREFIX.match(prefix))


def has_tissue_name(directory_name: str, file_name: str, subject: str) -> bool:
    """Return whether a free-form name, such as `gm.nii.gz` or `vbm/sub-01.nii`, names a tissue.

    Any unknown word rules it out: `gm_cbf.nii` is another measure within a tissue, in which 0 is
    missing data. `directory_name` counts only if `file_name` holds no more than identifiers.

    Parameters
    ----------
    directory_name, file_name
        The last two parts of the map's path.
    subject
        The subject's id, which is removed from both names.
    """
    words = _split_words(file_name, subject) or _split_words(directory_name, subject)
    has_qualifier = any(map(_TISSUE_QUALIFIER.fullmatch, words))
    nouns = [word for word in words if not _TISSUE_QUALIFIER.fullmatch(word)]
    return bool(nouns) and all(
        _TISSUE_WORD.fullmatch(word) or (has_qualifier and _WHITE_MATTER_WORD.fullmatch(word))
        for word in nouns
    )


def _split_words(name: str, subject: str) -> list[str]:
    """Return the lower-case words of `name`, without identifiers and neutral words."""
    label = re.escape(subject.removeprefix("sub-"))
    name = re.sub(rf"(?<![A-Za-z]){label}(?![A-Za-z])", "_", _IDENTIFYING_ENTITY.sub("_", name))
    words = re.findall(r"[a-z]+", name.lower())
    return [word for word in words if not _NEUTRAL_WORD.fullmatch(word)]
