"""Finding the channel axis of a graph's inputs. A graph from a native model may take NCHW inputs."""

from .graph import Graph, Node


def channel_axes(graph: Graph) -> dict[str, int]:
    """For each input, the channel axis: 1 if the graph transposes that axis to the end for a layer, else the last."""
    users, found = graph.users(), {}
    for start in graph.inputs:
        found[start.name], pending, seen = len(start.shape) - 1, [start], set()
        while pending:
            for user in users[pending.pop().name]:
                if user is None or user.name in seen or len(user.shape) != len(start.shape):
                    continue
                seen.add(user.name)
                if user.op == "transpose" and user.attrs["axes"] == (0, *range(2, len(start.shape)), 1):
                    found[start.name] = found[start.name] if _gives_keys(user, users) else 1
                elif user.op not in ("transpose", "reshape") and not (user.operation.is_layer or user.operation.folds):
                    pending.append(user)
    return found


def _gives_keys(transpose: Node, users: dict[str, list[Node | None]]) -> bool:
    """Whether it only turns the keys of an attention that is still written out, and will be merged into one node."""
    reached = [
        x for x in users[transpose.name] if x and x.operation.multiplies_matrices and x.inputs[1] == transpose.name
    ]
    if len(reached) < len(users[transpose.name]):
        return False
    for node in reached:
        if node.operation.mask == "ends":
            return True
        reached += [x for x in users[node.name] if x and x.shape == node.shape and x not in reached]
    return False
