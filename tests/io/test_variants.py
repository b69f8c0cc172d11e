"""VCF and tables of variants, however they were saved."""

import csv
import gzip

import pytest

from ridgeline.io import variants

VCF = (
    "##fileformat=VCFv4.2\n##INFO=<ID=X,Description=chrom,pos,ref,alt>\n#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\n"
    '1\t1234\t.\tA\tC,AT\t.\t.\t"X\nchrX\t7\trs1\tGT\tG\t.\t.\tY"\n'
)
TABLE = 'chrom,pos,ref,alt\n1,1234,A,"C,AT"\nchrX,7,GT,G\n'
SAVED_AS = {
    "VCF": VCF.encode(),
    "gzip": gzip.compress(VCF.encode()),
    "CRLF and a BOM": VCF.replace("\n", "\r\n").encode("utf-8-sig"),
    "VCF from a spreadsheet": VCF.replace("C,AT", '"C,AT"').encode(),
    "VCF with spaces": VCF.replace('"', "").replace("\t", "   ").encode(),
    "table": TABLE.encode(),
    "comments and ids": b'id,chrom,pos,ref,alt\n#1,1,1234,A,"C,AT"\n# checked, twice\n#2,chrX,7,GT,G\n',
    "CR": TABLE.replace("\n", "\r").encode(),
    "a title and empty rows": ("My variants,,,\n\n" + TABLE.replace("\n", "\n,,,\n\n")).encode(),
    "semicolons": b"CHR; Pos; Ref; Alt\n1; 1.234; a; c, at\nchrX; 7; gt; g",
    "other names": b'Alt allele\tposition (hg19)\tx\tContig\treference\nC,AT\t1,234\t"a\nb"\t1\tA\nG\t7.0\t\tchrX\tGT',
}


@pytest.fixture
def read(tmp_path):
    def read_content(content):
        (tmp_path / "in").write_bytes(content if isinstance(content, bytes) else content.encode())
        return variants.read(tmp_path / "in")

    return read_content


@pytest.mark.parametrize("form", SAVED_AS)
def test_forms(read, form):
    assert read(SAVED_AS[form]) == [("1", 1234, "A", "C", ""), ("1", 1234, "A", "AT", ""), ("chrX", 7, "GT", "G", "")]


@pytest.mark.parametrize(
    ("row", "note"),
    [
        *((f"1,{pos},A,C", "POS is not") for pos in ("0", "-4", "1.5", "1.000", "4.1E+07", "", "9" * 5000)),
        *((f"1,5,A,{alt}", "ALT is symbolic") for alt in ("<DEL>", "*", "A]2:7]", "R", "C/T")),
        *((f"1,5,A{end}", "ALT is missing") for end in (",.", ",-", "", ",NA", ",NaN")),
        ("1,5,-,A", "REF is missing"),
        ("1,5,A,C,T", "more cells than the header"),
    ],
    ids=lambda text: text[:20],
)
def test_a_faulty_row_stays(read, row, note):
    faulty, sound = read(f"chrom,pos,ref,alt\n{row}\n2,6,A,T\n")
    assert note in faulty.note and sound == ("2", 6, "A", "T", "")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,5,A,C\n", "has no header"),
        ("chrom,start,ref,alt\n1,5,A,C\n", "columns named chrom, pos"),  # a start may count from 0
        ("chrom,pos_hg19,pos_hg38,ref,alt\n", "several columns for pos: pos_hg19, pos_hg38"),
        ('chrom,pos,ref,alt\n1,5,A,"C\n1,6,A,C\n', "quotation mark"),
        (gzip.compress(b"BCF\2\2\0\0", mtime=0), "binary"),
    ],
)
def test_a_bad_file(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_limits(read, monkeypatch):
    usual = csv.field_size_limit()
    assert len(read(f"chrom,pos,ref,alt\n1,1,{'A' * (usual + 1)},A\n")[0].ref) == usual + 1
    assert csv.field_size_limit() == usual
    monkeypatch.setattr(variants, "MOST_ALLELES", 2)
    with pytest.raises(ValueError, match="more than 2 alleles"):
        read(TABLE)
