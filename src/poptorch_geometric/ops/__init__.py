"""Forms of PyG's searches and layers whose shapes do not depend on data."""

from torch_geometric.nn import InstanceNorm as InstanceNorm

from poptorch_geometric.ops import searches as searches
from poptorch_geometric.ops.knn import knn as knn
from poptorch_geometric.ops.knn_graph import knn_graph as knn_graph
from poptorch_geometric.ops.knn_interpolate import knn_interpolate as knn_interpolate
from poptorch_geometric.ops.layers import Aggregation as Aggregation
from poptorch_geometric.ops.layers import ClusterGCNConv as ClusterGCNConv
from poptorch_geometric.ops.layers import HeteroLinear as HeteroLinear
from poptorch_geometric.ops.layers import MFConv as MFConv
from poptorch_geometric.ops.radius import radius as radius
from poptorch_geometric.ops.radius import radius_graph as radius_graph
