"""A paragraph for the methods section of a paper, from what the project's records say."""

from collections.abc import Iterable, Sequence
from importlib import metadata

from ddw.models.registry import MODELS
from ddw.physics.wedge import Wedge
from ddw.project.results import Result
from ddw.reporting.fit import Fitted
from ddw.tomograms.record import TomogramRecord
from ddw.version import VERSION

_WORKS = {
    "Wiedemann and Heckel, 2024": "Wiedemann and Heckel. A deep learning method for simultaneous "
    "denoising and missing wedge reconstruction in cryogenic electron tomography. Nature "
    "Communications, 2024.",
    "Lehtinen et al., 2018": "Lehtinen et al. Noise2Noise: Learning image restoration without "
    "clean data. ICML, 2018.",
    "Liu et al., 2022": "Liu et al. Isotropic reconstruction for electron tomography with deep "
    "learning. Nature Communications, 2022.",
    "Pang et al., 2021": "Pang et al. Recorrupted-to-Recorrupted: Unsupervised deep learning for "
    "image denoising. CVPR, 2021.",
    "Jordan et al., 2024": "Jordan et al. Muon: An optimizer for hidden layers in neural networks. "
    "2024.",
    "Cohen and Welling, 2016": "Cohen and Welling. Group equivariant convolutional networks. "
    "ICML, 2016.",
}
_FITTED = (
    "learns to remove noise and to fill the missing wedge by the method of DeepDeWedge (Wiedemann "
    "and Heckel, 2024), building on Noise2Noise (Lehtinen et al., 2018) and IsoNet (Liu et al., "
    "2022)"
)
_GENERAL = "removes noise and fills the missing wedge with a network trained on simulations alone"
_CAPS = (
    "The top and bottom of vesicles were not measured; they were predicted from their sides by a "
    "network trained on simulations."
)
GAINED_NOTHING = (
    "Unseen data showed no gain from the fit, so the general model's weights were kept."
)
_CHOICES = {
    "fill_wedge": "the missing wedge was left empty, so the result is only denoised",
    "strength": "measured data was mixed back in (denoising strength {})",
    "erase_beads": "gold beads were erased",
    "invert_contrast": "the contrast was inverted",
    "separate_halves": "each half was also restored by itself, with a network that had seen both, "
    "so their FSC is not a gold-standard FSC",
}


def methods(
    fitted: Fitted,
    tomograms: Sequence[TomogramRecord],
    results: Sequence[Result],
    changes: Sequence[Sequence[str]],
) -> str:
    """`changes` suited each tomogram to the model."""
    card = fitted.checkpoint.card
    general = fitted.is_general
    sentences = [
        f"Tomograms were restored with ddw {VERSION} (PyTorch {metadata.version('torch')}; "
        f"{card.method}), which {_GENERAL if general else _FITTED}.",
        *_data(tomograms),
        *([f"The weights have the hash {fitted.checkpoint.digest}."] if general else _fit(fitted)),
        *([_CAPS] if card.network.get("cap_widths") and _any_filled(results) else []),
        *_choices(results, changes),
    ]
    return " ".join(sentences)


def citations(text: str) -> list[str]:
    """The works that the paragraph cites."""
    return [work for short, work in _WORKS.items() if short in text]


def _any_filled(results: Sequence[Result]) -> bool:
    return any("fill_wedge" not in result.choices for result in results)


def _data(tomograms: Sequence[TomogramRecord]) -> list[str]:
    if not tomograms:
        return []
    single = all(len(one.files) == 1 for one in tomograms)
    kind = "without halves, so the noise was estimated" if single else "in two independent halves"
    facts = [f"The input was {_counted(len(tomograms), 'tomogram')} {kind}"]
    if size := _span(one.voxel_size for one in tomograms if one.voxel_size):
        facts.append(f"the voxel size was {size} Å")
    if wedges := [one.wedge for one in tomograms if one.wedge]:
        low, high = min(w.tilt_min for w in wedges), max(w.tilt_max for w in wedges)
        common = f"lay within the range from {Wedge(low, high)}"
        facts.append(f"the tilts {f'ran from {wedges[0]}' if len(set(wedges)) == 1 else common}")
    sentences = ["; ".join(facts) + "."]
    if factors := [one.view.factor for one in tomograms if one.view.resamples]:
        sentences.append(
            f"That is after resampling by Fourier cropping, by a factor of {_span(factors)}."
        )
    if ctfs := [one.ctf for one in tomograms if one.ctf]:
        sentences.append(
            f"The CTF was corrected with one defocus for each tomogram "
            f"({_span(ctf.defocus_um for ctf in ctfs)} µm, "
            f"{_span(ctf.voltage_kv for ctf in ctfs)} kV, Cs {_span(c.cs_mm for c in ctfs)} mm, "
            f"amplitude contrast {_span(ctf.amplitude_contrast for ctf in ctfs)})."
        )
    return sentences


def _fit(fitted: Fitted) -> list[str]:
    checkpoint, subtomos = fitted.checkpoint, fitted.subtomos
    card, plan = checkpoint.card, checkpoint.fit and checkpoint.fit.plan
    network = ", ".join(f"{name} {value}" for name, value in card.network.items())
    text = f"The network ({network}) was fitted"
    text += "" if fitted.version else " in another project,"
    if fitted.had_a_start:
        text += " from the weights of an earlier model"
    elif card.recipe == "adapted":
        text += " from weights that were trained on simulations"
    text += f" for {checkpoint.step} steps" + ("" if fitted.finished else " so far")
    if subtomos:
        text += f" on {_counted(subtomos.counts['fitting'], 'subtomogram')}"
        if subtomos.manifest:
            text += f" from {_counted(len(subtomos.manifest.tomograms), 'tomogram')}"
    if plan:
        text += f" (batches of {plan.global_batch}, {card.subtomo_size}³ voxels, seed {plan.seed})"
    if techniques := MODELS[card.recipe].techniques:
        text += f", with {' and '.join(techniques)}"
    return [f"{text}.", *([GAINED_NOTHING] if fitted.gained_nothing else [])]


def _choices(results: Sequence[Result], changes: Sequence[Sequence[str]]) -> list[str]:
    made = [result.choices for result in results]
    phrases = [f"the network's input was {' and '.join(own)}" for own in changes if own]
    phrases += [
        text.format(own[name]) for name, text in _CHOICES.items() for own in made if name in own
    ]
    return [
        f"{phrase[0].upper()}{phrase[1:]}."
        if (count := phrases.count(phrase)) == len(changes)
        else f"For {_counted(count, 'tomogram')}, {phrase}."
        for phrase in dict.fromkeys(phrases)
    ]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _span(values: Iterable[float]) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(f"{value:.4g}" for value in ordered[:1] + ordered[-1:]))
