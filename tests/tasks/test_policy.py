import pytest

from monai_conformal import InputError
from monai_conformal.tasks import as_policy


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "policy.yaml").write_text(text, encoding=encoding)
        return as_policy(tmp_path / "policy.yaml")

    return read


@pytest.mark.parametrize("text", ["alpha: 5%", "alpha: 5e-2", "alpha: 0,05", "Alpha: '5 %'\ngroups:\nMethod: APS\n"])
def test_ways_to_write_a_rate(read, text):
    assert read(text) == as_policy({"alpha": 0.05})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_names_stay_text(read, encoding):
    policy = read("alpha: 0.1\nclasses: [no, 1, 010, 1.10, None, Ödem]\none per patient: No", encoding)
    assert policy.class_names == ("no", "1", "010", "1.10", "None", "Ödem")
    assert not policy.one_per_patient


def test_anchors_and_merge_keys(read):
    policy = read("alpha: .1\nfindings:\n  a: &a {classes: a, miss_rate: 5%}\n  b: {<<: *a, classes: b}")
    assert (policy.findings["b"].classes, policy.findings["b"].miss_rate) == (("b",), 0.05)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "alpha is missing"),
        ("alpha:0.1", "space after the colon"),
        ("alpha: 10", "alpha: '10' is not a proportion"),
        ("alpha: nan", "not a proportion"),
        ("alpha: 0.1\nalpha: 0.2", "line 2: 'alpha' is given twice"),
        ("alpha: 0.1\ngroups:\n\t- sex", "line 3.*Indent with spaces"),
        ("alpha: 0.1\nmetod: aps", "unknown key 'metod'. Did you mean 'method'"),
        ("alpha: 0.1\nfindings: {a: {classes: a, mis_rate: 0.1}}", "findings.a: unknown key.*'miss_rate'"),
        ("alpha: 0.1\nfindings: {a: {classes: a}}", "give a miss_rate"),
        ("alpha: 0.1\nclasses: [{name: a, code: {scheme: S, value: a\\b, meaning: m}}]", "no backslash"),
        ("alpha: 0.1\nmethod: best", "method: should be 'lac'.*not 'best'"),
        ("alpha: 0.1\ntemperature: hot", "temperature: should be a number above 0 or auto"),
        ("alpha: 0.1\nmethod: gaps", "needs groups"),
        ("alpha: 0.1\nmethod: lac\ntask: ordinal", "gaps between the grades"),
        ("alpha: 0.1\naccept: {dice: 0.8, fdr: 0.1}", "'accept'.*names no task. Write `task: segmentation`,"),
        ("alpha: 0.1\nUnit: mL", "'unit' belongs to.*Write `task: regression` or `task: segmentation`,"),
        ("alpha: 0.1\ntask: regresion\nunit: a\nrange: [0, 9]", "task is 'regresion'. Write `task: regression`,"),
        ("alpha: 0.1\nraps_lambda: 0.3", "belong to method raps"),
        ("alpha: 0.1\nconfidence: 0.9\none_per_patient: false", "independent cases"),
        ("alpha: 0.1\ngroups: [{attribute: age, bins: [65, 40]}]", "groups.1: bins must be in ascending order"),
        ("alpha: 0.1\ngroups: [sex, PatientSex]", "twice"),
        ("alpha: 0.1\ngroups: [PatientID]", "identifies a case"),
        ("alpha: 0.1\ngroups: [{attribute: race, merge: {a: x, b: X}}]", "into two groups"),
        ("alpha: 0.1\ngroups: [{attribute: race, merge: {a: 'b, c'}}]", "merge.a: put several values in brackets"),
        ("alpha: 0.1\ngroups: sex, age", "groups: put several values in brackets"),
        ("alpha: 0.1\ngroups:\n- attribute: age\nbins: [40]", "unknown key 'bins'. Check its indent"),
        ("alpha: 0.1\nfindings: {a: {classes: a, miss_rate: 0,05}}", "a comma ends a value"),
        ("alpha: 0.1\nfindings: {a: {classes:a}}", "space after the colon"),
        ("alpha: 0.1\nfindings:\n- a: {classes: a}", "no dash in front"),
        ("alpha: 0.1\nclasses: [a, null]", "classes.2: is empty.*null needs quotes"),
        ("alpha: !!float x", "line 1: YAML tags"),
        ('alpha: 0.1\nclasses: ["\\UFFFFFFFF"]', "line 2: .* is not a valid character.*single quotes"),
        ('alpha: "\\U00110000"', "line 1: .* is not a valid character"),
        ('alpha: 0.1\nclasses: [a, "\\uD800"]', "classes.2"),
    ],
    ids=lambda value: value[:40],
)
def test_a_mistake_is_named(read, text, message):
    with pytest.raises(InputError, match=f"policy.yaml.*{message}"):
        read(text)
