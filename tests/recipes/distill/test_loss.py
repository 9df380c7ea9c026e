import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cosine, pdist
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

from stoker.nn.packing import Tokens
from stoker.recipes.distill.config import Config
from stoker.recipes.distill.data.vocabulary import Vocabulary
from stoker.recipes.distill.data.windows import Windower
from stoker.recipes.distill.evaluation.rivals import StaticVectors
from stoker.recipes.distill.model import relations, static
from stoker.recipes.distill.model.losses import hidden_loss
from stoker.recipes.distill.model.network import Student
from stoker.recipes.distill.model.relations import relation_loss
from stoker.recipes.distill.model.teacher import load_teacher


def total(*given):
    return relation_loss(*given)[0]


def by_the_paper(student, teacher, lengths, heads):
    """Row by row, so with no padding and no mask."""

    def log_relations(row):
        split = row.unflatten(2, (heads, -1))
        scores = torch.einsum("ikhd,jkhd->khij", split, split) / split.shape[-1] ** 0.5
        return scores.log_softmax(dim=-1)

    rows = zip(student.split(lengths), teacher.split(lengths), strict=True)
    summed = sum(F.kl_div(*map(log_relations, pair), log_target=True, reduction="sum") for pair in rows)
    return summed / (student.shape[1] * heads)


def sides(lengths, widths, size=1.0, dtype=torch.float64):
    torch.manual_seed(0)
    student, teacher = (size * torch.randn(sum(lengths), 3, width, dtype=torch.float64) for width in widths)
    return student.to(dtype).requires_grad_(), teacher.to(dtype)


def with_gradient(loss, student, *rest):
    value = loss(student, *rest)
    return value, torch.autograd.grad(3 * value, student)[0]


@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=6),
    heads=st.integers(1, 4),
    head_widths=st.tuples(st.integers(1, 4), st.integers(1, 6)),
    size=st.sampled_from([0.1, 1.0, 30.0]),
    chunk=st.sampled_from([1, 1000, 1 << 20]),
)
def test_loss_and_gradient_are_those_of_the_plain_formula(lengths, heads, head_widths, size, chunk):
    given = *sides(lengths, [heads * width for width in head_widths], size), lengths, heads
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(relations._CHUNK_PAIRS, "cpu", chunk)
        found = with_gradient(total, *given)
        with torch.no_grad():
            value, by_kind = relation_loss(*given)
    assert value == found[0]
    each = [by_the_paper(given[0][:, [kind]], given[1][:, [kind]], lengths, heads) for kind in range(3)]
    torch.testing.assert_close(by_kind, torch.stack(each), rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(found, with_gradient(by_the_paper, *given), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_scores_beyond_its_range_do_no_harm(dtype):
    lengths = [3, 17, 9]
    student, teacher = sides(lengths, [8, 16], size=200.0, dtype=dtype)
    with torch.autocast("cpu", dtype=dtype):
        value, gradient = with_gradient(total, student, teacher, lengths, 2)
    exact = student.detach().double().requires_grad_()
    expected, slope = with_gradient(by_the_paper, exact, teacher.double(), lengths, 2)
    assert value.item() == pytest.approx(expected.item(), rel=1e-4)
    assert (gradient - slope).norm() < 0.01 * slope.norm()


def test_the_loss_keeps_only_one_gradient_for_the_backward_pass():
    student, teacher = sides([64] * 2, [24, 48], dtype=torch.float32)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
        relation_loss(student, teacher, [64] * 2, 12)
    assert kept == [student.numel()]


def test_the_hidden_term_is_the_cosine_distance_of_tokens_and_of_windows():
    states, targets = np.random.default_rng(0).normal(size=(2, 7, 5))
    expected = sum(map(cosine, states, targets))
    expected += sum(len(states[r]) * cosine(states[r].mean(0), targets[r].mean(0)) for r in np.s_[:3, 3:])
    found = hidden_loss(torch.tensor(states), torch.tensor(targets), Tokens.of([[0] * 3, [0] * 4]))
    assert found.item() == pytest.approx(expected, rel=1e-5)


def test_the_teacher_is_read_as_transformers_reads_it_and_no_further(any_teacher):
    teacher = load_teacher(Config(teacher=str(any_teacher), teacher_layer=2))
    plain = transformers.AutoModel.from_pretrained(any_teacher)
    rows = [
        teacher.tokenizer.encode(text).ids for text in ("the oak and some moss", "ship", "salt 바다 tide")
    ]
    inner = plain.transformer.layer[1] if hasattr(plain, "transformer") else plain.encoder.layer[1]
    projections = [module for module in inner.modules() if isinstance(module, torch.nn.Linear)][:3]
    states = [plain(torch.tensor([row]), output_hidden_states=True).hidden_states for row in rows]
    before, after = (torch.cat([row[layer][0] for row in states]) for layer in (1, 2))
    for name, module in teacher.network.named_modules():
        if name.endswith("layer.2"):
            module.register_forward_pre_hook(lambda *_: pytest.fail("a later layer ran"))
    view = teacher.view(Tokens.of(rows), True, True)
    expected = torch.stack([projection(before) for projection in projections], dim=1)
    torch.testing.assert_close((view.projections, view.states), (expected, after), atol=1e-4, rtol=1e-4)
    assert torch.equal(teacher.view(Tokens.of(rows), False, True).projections, view.projections)
    torch.testing.assert_close(teacher.states(Tokens.of(rows)), after, atol=1e-4, rtol=1e-4)


def student_of(folder, **sizes):
    config = Config(teacher=str(folder), heads=2, relation_heads=4, max_tokens=16, **sizes)
    teacher = load_teacher(config)
    vocabulary = Vocabulary(teacher.tokenizer, np.ones(teacher.tokenizer.get_vocab_size(), int), None)
    return Student(config, vocabulary, teacher), teacher, vocabulary


@pytest.mark.parametrize("shared", [True, False])
def test_the_students_relations_come_from_its_last_layer(teacher_of, shared):
    student, _, _ = student_of(teacher_of("bert"), width=24, layers=3, share_layers=shared)
    ids = [0, 9, 20, 31, 2]
    states = student.albert(torch.tensor([ids]), output_hidden_states=True).hidden_states
    attention = student.albert.encoder.albert_layer_groups[0 if shared else 2].albert_layers[0].attention
    expected = torch.stack(
        [part(states[2][0]) for part in (attention.query, attention.key, attention.value)], 1
    )
    torch.testing.assert_close(student(Tokens.of([ids, [0, 2]]), True).projections[:5], expected)


def test_the_fitted_vectors_are_those_of_a_ridge_regression():
    rng, weights = np.random.default_rng(0), np.array([0, *np.linspace(0.2, 1, 29)])
    features, texts, targets = (
        rng.normal(size=(30, 6)),
        rng.integers(1, 30, (50, 4)),
        rng.normal(size=(50, 3)),
    )
    table = (features - features[1:].mean(axis=0)) * weights[:, None]
    sums = normalize(table[texts].sum(axis=1))
    expected = Ridge(0.1 * 50 / 6, fit_intercept=False).fit(sums, targets).predict(table)
    given = [torch.tensor(features).float()], torch.tensor(weights).float(), Tokens.of(texts)
    found = static.fitted_vectors(*given, torch.tensor(targets)).numpy()
    np.testing.assert_allclose(found / found.std(), expected / expected.std(), atol=1e-4)


@pytest.mark.parametrize("shared", [True, False])
def test_a_new_student_embeds_a_text_as_the_sum_of_its_static_vectors_whatever_their_lengths(
    teacher_of, shared
):
    student, _, vocabulary = student_of(teacher_of("bert"), width=48, embedding_width=32, share_layers=shared)
    torch.manual_seed(0)
    vectors = torch.randn(len(vocabulary), 29) * torch.rand(len(vocabulary), 1)
    rotation, texts = static.start_as_static(student.albert, vectors), torch.randint(len(vocabulary), (20, 6))
    found = student.albert(texts).last_hidden_state.mean(dim=1)
    assert F.cosine_similarity(found, vectors[texts].sum(dim=1) @ rotation).min() > 0.98


@pytest.mark.parametrize("width", [24, 96])
def test_the_targets_keep_the_cosines_of_the_whitened_teacher_in_a_narrower_or_a_wider_student(
    teacher_of, width
):
    student, _, _ = student_of(teacher_of("bert"), width=width)
    torch.manual_seed(0)
    embeddings = F.normalize(torch.randn(200, 10) @ torch.randn(10, 48) + 1)
    student.aim_at(static.target_axes(embeddings, width), embeddings, torch.randn(200, width))
    whitened, sizes, _ = np.linalg.svd(embeddings.numpy(), full_matrices=False)
    expected = whitened * np.minimum(sizes, np.sqrt(np.mean(sizes**2)))
    np.testing.assert_allclose(
        pdist(student.targets(embeddings), "cosine"), pdist(expected, "cosine"), atol=1e-4
    )


def test_the_static_rival_is_the_weighted_pca_of_the_teachers_embedding_of_each_token(teacher_of):
    _, teacher, vocabulary = student_of(teacher_of("bert"), width=24)
    ids, plain = vocabulary.teacher_ids, transformers.AutoModel.from_pretrained(teacher_of("bert"))
    lone = plain(torch.tensor([[0, number, 2] for number in ids])).last_hidden_state.mean(dim=1).detach()
    found = teacher.lone_vectors(ids, Windower(teacher.tokenizer, 16))
    rival = StaticVectors.of(
        found, vocabulary, Windower(vocabulary.tokenizer, 16), parameters=5 * len(ids) + 4
    )
    zipf = 1 / np.arange(2, len(ids) + 2)
    table = PCA(5).fit_transform(lone) * (1e-4 / (1e-4 + zipf / zipf.sum()))[:, None]
    texts = ["the oak", "ship and tide", "moss", "salt near fern"]
    expected = [table[vocabulary.tokenizer.encode(text).ids[1:-1]].mean(axis=0) for text in texts]
    np.testing.assert_allclose(pdist(rival.vectors(texts)), pdist(expected), rtol=1e-3)
