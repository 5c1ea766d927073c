"""Builds FMUs: lag.c in either version of FMI, and the example's plant with OpenModelica."""

import os
import re
import shutil
import zipfile
from pathlib import Path

import filelock
import fmpy
import pytest

from tests.c_support import COMPILERS, call

PARAMETER = 'causality="parameter" variability="fixed"'
DISCRETE = 'variability="discrete"'
VARIABLES = [  # The name, the reference, the attributes, the type, and those of the type.
    ("plant.x", 0, 'causality="output" initial="exact"', "Real", 'start="0" unit="K" min="-50"'),
    ("u", 1, 'causality="input"', "Real", 'start="0" declaredType="Volt"'),
    ("load", 2, 'causality="input"', "Real", 'start="0"'),
    ("plant.tau", 3, PARAMETER, "Real", 'start="2" min="0" max="100" unit="s"'),
    *(
        (f"{x}_above", i, PARAMETER, "Real", 'start="1e9"')
        for i, x in enumerate(["fail", "nan", "stop"], 4)
    ),
    ("der(z[1])", 7, 'causality="local" initial="approx"', "Real", 'start="0"'),
    ("gear", 8, f'causality="input" {DISCRETE}', "Enumeration", 'start="1" declaredType="Gear"'),
    ("on", 9, f'causality="input" {DISCRETE}', "Boolean", 'start="true"'),
    ("steps", 10, f'causality="local" {DISCRETE}', "Integer", 'min="0"'),
]
ITEMS = "".join(f'<Item name="g{i}" value="{i}"/>' for i in (1, 2, 3))
VOLT = 'unit="V" min="-1" max="3"'
COMMON = '<UnitDefinitions><Unit name="K"/><Unit name="V"/><Unit name="s"/></UnitDefinitions>'
EXPERIMENT = '<DefaultExperiment startTime="10" stopTime="15" stepSize="0.5"/>'


def description(version, interface):
    if version == 2:
        head = 'guid="lag"'
        types = f'<SimpleType name="Volt"><Real {VOLT}/></SimpleType><SimpleType name="Gear">'
        types += f"<Enumeration>{ITEMS}</Enumeration></SimpleType>"
        form = '<ScalarVariable name="{}" valueReference="{}" {}><{} {}/></ScalarVariable>'
        alias = "height", 0, 'causality="local"', "Real", 'unit="K"'
        variables = "".join(form.format(*x) for x in [*VARIABLES, alias])
        structure = '<Outputs><Unknown index="1"/></Outputs>'
    else:
        head = 'instantiationToken="lag"'
        types = f'<Float64Type name="Volt" {VOLT}/>'
        types += f'<EnumerationType name="Gear">{ITEMS}</EnumerationType>'
        form = '<{3} name="{0}" valueReference="{1}" {2} {4}/>'
        variables = "".join(form.format(*x) for x in VARIABLES)
        variables = variables.replace("<Real ", "<Float64 ").replace("<Integer ", "<Int32 ")
        variables += '<Float64 name="time" valueReference="99" causality="independent"/>'
        array = '<Float64 name="{}" valueReference="{}" {}><Dimension start="2"/></Float64>'
        variables += array.format("pair", 11, 'causality="input" start="0 0" min="0" max="1"')
        variables += array.format("sums", 13, 'causality="local"')
        structure = '<Output valueReference="0"/>'
    return (
        f'<fmiModelDescription fmiVersion="{version}.0" modelName="lag" {head}>{interface}{COMMON}'
        f"<TypeDefinitions>{types}</TypeDefinitions>{EXPERIMENT}"
        f"<ModelVariables>{variables}</ModelVariables><ModelStructure>{structure}</ModelStructure>"
        "</fmiModelDescription>"
    )


def build(path, version, *flags, attributes="", kind="CoSimulation", platform=None):
    binary, headers = path.with_suffix(".bin"), Path(fmpy.__file__).parent / "c-code"
    flags = *flags, *["-DFMI3"] * (version == 3), "-shared", "-fPIC", f"-I{headers}"
    # A binary must have every function of the standard, even those that it does not support.
    names = re.findall(
        r"FMI\d_Export \w+ +(\w+);", (headers / f"fmi{version}Functions.h").read_text()
    )
    unsupported = "".join(f"__attribute__((weak)) int {x}(void) {{ return 3; }}\n" for x in names)
    path.with_suffix(".c").write_text(unsupported)
    sources = Path(__file__).with_name("lag.c"), path.with_suffix(".c")
    call(COMPILERS[0], *flags, *sources, "-o", binary, "-lm")
    platform = platform or (fmpy.platform if version == 2 else fmpy.platform_tuple)
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(binary, f"binaries/{platform}/lag{fmpy.sharedLibraryExtension}")
        interface = f'<{kind} modelIdentifier="lag" {attributes}/>'
        archive.writestr("modelDescription.xml", description(version, interface))
    fmpy.read_model_description(path, validate=True)
    return path


def copy_heater(folder):
    """Copy the example and its FMU, which is built once for all processes of a run of the tests."""
    if not shutil.which("omc"):
        pytest.skip("OpenModelica is not installed.")
    built = Path(os.environ["TROPISM_CACHE"]) / "heater"
    with filelock.FileLock(built.with_suffix(".lock")):
        if not (built / "Heater.fmu").exists():
            shutil.copytree(
                Path(__file__).parents[3] / "examples" / "fmu", built, dirs_exist_ok=True
            )
            printed = call("omc", "build.mos", cwd=built)
            assert (built / "Heater.fmu").exists(), printed
    shutil.copytree(built, folder, dirs_exist_ok=True)
