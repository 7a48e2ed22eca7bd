//! The order in which the paths of a divergent warp run, so that they meet again soon.

/// Each instruction's position in reverse postorder: apart from loops, it comes after all that
/// lead to it. The text's own order will not do, since compilers move rare paths to the end.
pub fn ranks(mut successors: Vec<Vec<usize>>) -> Vec<u32> {
    // The last in the text is visited first, and so ranks last: a loop's exit after its body.
    successors.iter_mut().for_each(|next| next.sort_unstable());
    let mut ranks = vec![0; successors.len()];
    let mut visited = vec![false; successors.len()];
    let mut rank = successors.len() as u32;
    let mut stack = vec![0];
    visited[0] = true;
    while let Some(&at) = stack.last() {
        match successors[at].pop() {
            Some(next) if visited[next] => {}
            Some(next) => {
                visited[next] = true;
                stack.push(next);
            }
            None => {
                rank -= 1;
                ranks[at] = rank;
                stack.pop();
            }
        }
    }
    ranks
}
