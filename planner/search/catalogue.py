"""The profiles of one space, each made when it is first asked for."""

from cluster_specs.errors import InputError
from planner.graph.ir import BATCH, Array
from planner.search import shardings
from planner.search.bounds import Arithmetic
from planner.search.op_choices import Terms
from planner.search.profiles import Profile, Profiler, Stored, sketch
from planner.search.space import Family, Frame, Pipeline, Space, Storage
from planner.sharding.sharding import Sharding
from spmd_rules import Mesh

# A larger micro-batch never takes longer for each sample, so a very large one bounds all of a family's.
_LARGE_MICRO_BATCH = 1024


class Catalogue:
    """Shared by the searches of one space. `faults` keeps the reasons why families were impossible."""

    def __init__(self, space: Space) -> None:
        self.space, self.arithmetic = space, Arithmetic(space)
        self.faults: list[str] = []
        self._profiler = Profiler(self.arithmetic.device_pricer)
        self._profiles: dict[tuple[Family, int], Profile | None] = {}
        self._shardings: dict[tuple[Sharding, int], Sharding | None] = {}
        self.large = space.job.global_batch if BATCH in space.graph.fixed else _LARGE_MICRO_BATCH

    def of(self, family: Family, micro_batch: int) -> Profile | None:
        if (key := (family, micro_batch)) not in self._profiles:
            self._profiles[key] = None
            try:
                if sharding := self._sharding(family, micro_batch):
                    plan = sketch(self.space, self.space.smallest_mesh(family), micro_batch, sharding)
                    same_program = micro_batch != self.large and family.sharding != "searched"
                    large = self.of(family, self.large) if same_program else None
                    ratio = self.samples(family, micro_batch) / self.samples(family, self.large)
                    like = (large, ratio) if large else None
                    self._profiles[key] = self._profiler.profile(plan, family.recompute, like)
            except InputError as error:
                self.faults.append(str(error))
        return self._profiles[key]

    def exact(self, frame: Frame, pipeline: Pipeline, storage: Storage) -> tuple[Profile, Stored] | None:
        mesh = self.space.mesh(frame.family, frame.dp, frame.pp, storage.zero_group)
        sharding, rough = (
            self._sharding(frame.family, frame.micro_batch, mesh),
            self.of(frame.family, frame.micro_batch),
        )
        if not (sharding and rough):
            return None
        plan = sketch(self.space, mesh, frame.micro_batch, sharding, pipeline.schedule)
        return self._profiler.exact(plan, frame.family.recompute, storage, rough)

    def lagging_nbytes(self, frame: Frame) -> Array:
        family = frame.family
        sharding = self._sharding(family, self.large)
        assert sharding
        plan = sketch(self.space, self.space.smallest_mesh(family), self.large, sharding, "zero-bubble")
        scale = frame.micro_batch / self.samples(family, self.large)
        return scale * self._profiler.lagging_nbytes(plan, family.recompute)

    def samples(self, family: Family, micro_batch: int) -> int:
        """Those that a profile is for. A graph whose batch is fixed has it all on the smallest mesh."""
        mesh = self.space.smallest_mesh(family)
        return self.large // mesh.size(mesh.axes("dp")) if BATCH in self.space.graph.fixed else micro_batch

    def _sharding(self, family: Family, micro_batch: int, mesh: Mesh | None = None) -> Sharding | None:
        space, mesh = self.space, mesh or self.space.smallest_mesh(family)
        base = shardings.standard(space, family, mesh)
        if family.sharding != "searched":
            return base if shardings.obeys_pins(space, base) else None
        if (key := (base, micro_batch)) not in self._shardings:
            steps = max(1, space.job.global_batch * family.tp * family.cp // (space.cluster.devices * micro_batch))
            found = shardings.searched(space, base, mesh, micro_batch, self.arithmetic.device, Terms(steps))
            self._shardings[key] = found[0][0] if found else None
        return self._shardings[key]
