//! Concatenation and padding, as copies into parts of the result.

use sintered_ir::op::{Concat, Pad};

use crate::recipe::{Array, CHECKED, Recipe};

pub fn concat(recipe: &mut Recipe, op: &Concat, parts: &[Array], result: &Array) {
    let mut start = 0;
    for part in parts {
        let len = part.shape()[op.axis];
        recipe.copy(part, &result.narrow(op.axis, start, len));
        start += len;
    }
}

pub fn pad(recipe: &mut Recipe, op: &Pad, x: &Array, result: &Array) {
    let (interior, offset) = op.interior(result, x.shape()).expect(CHECKED);
    recipe.fill(result, op.value);
    recipe.copy(x, &result.view(interior, offset));
}
