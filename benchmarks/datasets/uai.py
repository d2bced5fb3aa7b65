"""Which UAI models the benchmarks use, and where each file goes."""

import io
import lzma
import tarfile
from pathlib import PurePosixPath

from benchmarks.datasets.download import Files

MODELS = {
    "mar_pr": """
        Alchemy_11 CSP_11 CSP_12 DBN_11 DBN_12 DBN_16 Grids_11 Grids_12 Grids_14 Grids_16 Grids_18
        ObjectDetection_11 ObjectDetection_28 ObjectDetection_35 ObjectDetection_53
        ObjectDetection_74 Pedigree_11 Pedigree_12 Promedus_11 Promedus_13 Promedus_24 Promedus_26
        Promedus_33 Segmentation_11 Segmentation_12 Segmentation_13 Segmentation_15 linkage_14
        linkage_16 linkage_22 relational_3 relational_4""",
    "pr": "2bitcomp_5.cnf 2bitmax_6.cnf c432.isc.cnf log-1.cnf sat-grid-pbl-0010.cnf BN_74",
    "map": """
        Grids_26 Grids_28 Grids_19 Segmentation_12 Segmentation_13 Segmentation_16 Promedas_52
        Promedas_70 wcsp_11 wcsp_15 ObjectDetection_11 ProteinFolding_19 ImageAlignment_12""",
}
# For each of our folders, the origin's folder that holds each kind of file.
KINDS = {
    "mar_pr": {".uai": "MAR", ".uai.evid": "MAR", ".uai.MAR": "MAR", ".uai.PR": "PR"},
    "pr": {".uai": "PR", ".uai.evid": "PR", ".uai.PR": "PR"},
    "map": {".uai": "MAP", ".uai.evid": "MAP"},
}
# Whether variable elimination, or a trivial bound, agrees with the published partition function.
STATUS = {
    "confirmed": """
        Alchemy_11 CSP_12 DBN_11 DBN_12 DBN_16 Grids_11 Grids_12 Grids_14 ObjectDetection_11
        Pedigree_12 Promedus_11 Promedus_13 Promedus_24 Promedus_26 Promedus_33 Segmentation_11
        Segmentation_12 Segmentation_13 Segmentation_15""",
    "WRONG": "relational_3 relational_4 sat-grid-pbl-0010.cnf",
}
SOURCES = {
    f"{folder}/{name}{suffix}": f"{source}/{name}{suffix}"
    for folder, names in MODELS.items()
    for name in names.split()
    for suffix, source in KINDS[folder].items()
}
MERLIN = (
    *("ChestClinic", "cancer", "paskin", "pedigree1"),
    *("uai-dual-circ-reduced", "uai-dw-nopr-2017-04-30-logs"),
)
PEDIGREES, PEDIGREE = "UAI-2012/PE/Pedigree.tgz", "Family2Dominant.20.5loci.uai"


def index(files: Files) -> bytes:
    lines = ["file\tpublished_log10_z\tstatus\n"]
    status = {name: word for word, names in STATUS.items() for name in names.split()}
    for folder, names in MODELS.items():
        for name in names.split():
            path, facts = f"{folder}/{name}.uai", ("", "")
            if answer := files.get(f"{path}.PR"):
                facts = answer.decode().split()[-1], status.get(name, "not-recomputed")
            lines.append("\t".join([path, *facts]) + "\n")
    return "".join(lines).encode()


def uai2014(competition: Files, licence: Files) -> dict:
    files = {path: competition[source] for path, source in SOURCES.items()}
    return files | {"index.tsv": index(files), "LICENSE.dechterlab": licence["LICENSE"]}


def uai_other(merlin: Files, toulbar2: Files, dechterlab: Files) -> dict:
    files = {}
    proteins = {path: content for path, content in dechterlab.items() if path != PEDIGREES}
    for folder, own in ("merlin", merlin), ("toulbar2", toulbar2), ("protein", proteins):
        for path, content in own.items():
            name = PurePosixPath(path).name
            if name.endswith(".uai.xz"):
                name, content = name.removesuffix(".xz"), lzma.decompress(content)
            files[f"{folder}/{name}"] = content
    with tarfile.open(fileobj=io.BytesIO(dechterlab[PEDIGREES])) as archive:
        for path in f"uai/{PEDIGREE}", f"evid/{PEDIGREE}.evid":
            files[f"uai2012/{PurePosixPath(path).name}"] = archive.extractfile(path).read()
    return files
