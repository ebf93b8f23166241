//! Reading and adding by index.

use super::pointwise::times_alpha;

family! { |a|
    "index_select" => a.input().index_select(a.int("dim"), a.tensor("index")),
    "index_add" => a.input().index_add(a.int("dim"), a.tensor("index"), &times_alpha(a, "source")),
    "gather" => a.input().gather(a.int("dim"), a.tensor("index")),
    "scatter_add" => a.input().scatter_add(a.int("dim"), a.tensor("index"), a.tensor("src")),
}
