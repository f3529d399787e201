"""JUnit XML: one test case for the verdict, and one for each module."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from layerdiff_core.config.typed_text import printable
from layerdiff_core.models.prompts import without_prompts
from layerdiff_core.models.report import Report
from layerdiff_core.render.numbers import layer_value
from layerdiff_core.render.terminal import text


def junit(report: Report, *, with_prompts: bool = False) -> str:
    report = report if with_prompts else without_prompts(report)
    title = printable(f"layerdiff: {report.candidate.name} against {report.baseline.name}")
    suites = Element("testsuites")
    suite = SubElement(suites, "testsuite", name=title)
    _add_verdict(suite, report)
    _add_modules(suite, report)
    counts = {"tests": "", "failures": "/failure", "errors": "/error", "skipped": "/skipped"}
    for element in (suites, suite):
        for name, child in counts.items():
            element.set(name, str(len(suite.findall(f"testcase{child}"))))
    indent(suites)
    # Character references keep the file valid whatever encoding it is saved in.
    body = tostring(suites, encoding="us-ascii").decode()
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n'


def _add_verdict(suite: Element, report: Report) -> None:
    case = SubElement(suite, "testcase", classname="layerdiff", name="verdict")
    # CI shows a skipped test as green, so an inconclusive comparison is an error.
    if tag := {"regression": "failure", "inconclusive": "error"}.get(report.verdict):
        outcome = SubElement(case, tag, type=report.verdict, message=printable(report.summary))
    else:
        outcome = SubElement(case, "system-out")
    outcome.text = text(report)


def _add_modules(suite: Element, report: Report) -> None:
    explanations = {culprit.module: culprit.explanation for culprit in report.culprits}
    layers = {layer.module: layer for layer in report.layers}
    for module in dict.fromkeys([*layers, *explanations]):
        name = printable(module) or "(root)"
        case = SubElement(suite, "testcase", classname="layerdiff.modules", name=name)
        if module in explanations:
            SubElement(case, "failure", type="culprit", message=printable(explanations[module]))
        elif report.verdict == "inconclusive":
            SubElement(case, "skipped", message="The comparison is inconclusive.")
        if layer := layers.get(module):
            SubElement(case, "system-out").text = f"rel L2 {layer_value(layer, 'rel_l2')}"
