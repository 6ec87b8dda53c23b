// Plans a batch of requests as a binary forest. A leaf is a request, and an inner node holds the documents that
// all its leaves share. Serving the leaves depth first, each with its ancestors' documents in front, saves one
// prefill of every inner node's documents. So the forest to find is the one whose inner nodes weigh most.
//
// `merge` builds it greedily, `refine` improves it by moving subtrees, and `emit` reads it out. Each step looks
// at a bounded number of candidates, so time stays linear even when one document is in every request.

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <queue>
#include <random>
#include <tuple>
#include <vector>

namespace py = pybind11;

namespace {

using Ids = std::vector<int32_t>;
using Array = py::array_t<int32_t, py::array::c_style | py::array::forcecast>;

constexpr int kNone = -1;
constexpr int kSmall = 20'000;    // requests; up to here a wide search takes a few seconds at most
constexpr size_t kShortlist = 8;  // candidates that are compared exactly
constexpr size_t kMaxClimb = 24;  // ancestors that a move may change

class Forest {
 public:
  Forest(std::vector<Ids> requests, Ids lengths, int head, int block)
      : requests_(std::move(requests)), lengths_(std::move(lengths)), n_(requests_.size()),
        offset_(head % block), block_(block), nodes_(2 * requests_.size()), near_(n_) {
    for (int i = 0; i < n_; ++i) {
      nodes_[i].documents = requests_[i];
      std::sort(nodes_[i].documents.begin(), nodes_[i].documents.end());
      unused_.push_back(2 * n_ - 1 - i);
    }
  }

  // Repeatedly joins the two trees that share most. Sets only shrink, so a queued weight is an upper bound.
  void merge() {
    link_postings();
    tree_.resize(n_);
    std::iota(tree_.begin(), tree_.end(), 0);
    votes_.assign(n_, 0);
    std::priority_queue<std::tuple<int64_t, int, int>> queue;
    auto propose = [&](int group, Ids* near) {
      auto [weight, partner] = best_partner(group, near);
      if (weight > 0) queue.emplace(weight, -group, partner);
    };
    for (int group : similar_first_) propose(group, &near_[group]);
    while (!queue.empty()) {
      auto [weight, negated, partner] = queue.top();
      queue.pop();
      int group = -negated;
      if (tree_[group] == kNone) continue;
      if (tree_[partner] != kNone && shared(tree_[group], tree_[partner]) == weight) {
        tree_[group] = join(tree_[partner], tree_[group]);
        tree_[partner] = kNone;
        unlink_postings(partner, {});
        unlink_postings(group, nodes_[tree_[group]].documents);
      }
      propose(group, nullptr);
    }
  }

  // Annealing: cuts out a subtree and grafts it where it saves most, give or take noise that fades to nothing.
  void refine() {
    if (n_ < 3) return;
    const int64_t moves = n_ <= kSmall ? std::min<int64_t>(600LL * n_, 1'500'000) : n_;
    const double typical = std::accumulate(lengths_.begin(), lengths_.end(), 0.0) / lengths_.size();
    const double heat = moves >= 20LL * n_ ? 1.5 * typical : 0;  // a short run could not cool down again
    std::mt19937 random(0);  // its output is fixed by the standard, so plans are the same everywhere
    for (int64_t move = 0; move < moves; ++move) {
      const int leaf = similar_first_[move % n_];
      int cut = leaf;
      while (random() % 2 && nodes_[cut].parent != kNone) cut = nodes_[cut].parent;
      if (near_[leaf].empty() || nodes_[cut].documents.empty()) continue;
      const int sibling = other_child(cut);
      if (sibling != kNone && !climb(nodes_[cut].parent, cut)) continue;  // deep in a run of equal sets
      if (sibling != kNone) detach(cut, sibling);

      const double noise = heat * std::max(0.0, 1 - 1.1 * move / moves);
      double most = 0;
      int target = kNone;
      auto consider = [&](int start) {
        if (!climb(start, cut)) return false;
        int64_t lost = 0;  // by the ancestors, whose sets shrink to what `cut` has too
        for (auto step = chain_.rbegin(); step != chain_.rend(); ++step) {
          const int64_t kept = saving(step->second);
          const double value = kept - lost + (noise + 0.5) * (random() / 4294967296.0);
          if (step->second > 0 && value > most) most = value, target = step->first;
          lost += saving(weight(step->first)) - kept;
        }
        return true;
      };
      if (sibling != kNone && !consider(sibling)) target = sibling;
      else for (int other : near_[leaf]) consider(other);
      if (target != kNone) join(target, cut);
    }
  }

  // Writes the requests in serving order, and for each request its ranks in prompt order, at its own offset.
  void emit(const int32_t* offsets, int32_t* sequence, int32_t* ranks) const {
    // Documents go by the depth of the node that brought them in, and there by rank in the first request served.
    std::vector<std::pair<int, int64_t>> place(lengths_.size(), {kNone, kNone});
    std::vector<bool> served(n_);
    int64_t placed = 0;
    for (int request = 0; request < n_; ++request) {
      if (served[request]) continue;
      int root = request;
      while (nodes_[root].parent != kNone) root = nodes_[root].parent;
      std::vector<std::tuple<int, int, bool>> stack{{root, 0, false}};
      while (!stack.empty()) {
        auto [id, depth, leaving] = stack.back();
        stack.pop_back();
        for (int document : nodes_[id].documents) {
          if (place[document].first == (leaving ? depth : kNone)) place[document] = {leaving ? kNone : depth, kNone};
        }
        if (leaving) continue;
        stack.emplace_back(id, depth, true);
        if (id >= n_) {
          auto [first, second] = std::minmax(nodes_[id].children[0], nodes_[id].children[1]);
          stack.emplace_back(second, depth + 1, false);
          stack.emplace_back(first, depth + 1, false);
          continue;
        }
        const Ids& documents = requests_[id];
        for (int document : documents) {
          if (place[document].second == kNone) place[document].second = placed++;
        }
        int32_t *begin = ranks + offsets[id], *end = begin + documents.size();
        std::iota(begin, end, 0);
        std::sort(begin, end, [&](int a, int b) { return place[documents[a]] < place[documents[b]]; });
        served[*sequence++ = id] = true;
      }
    }
  }

 private:
  struct Node {
    Ids documents;  // sorted
    int parent = kNone;
    int children[2] = {kNone, kNone};
  };
  struct Posting {  // one group in one document's list
    int next[2];    // in both directions
    int group, document;
  };

  int64_t saving(int64_t tokens) const { return (offset_ + tokens) / block_ * block_; }  // whole blocks only

  int64_t weight(int id) const {
    int64_t total = 0;
    for (int document : nodes_[id].documents) total += lengths_[document];
    return total;
  }

  int64_t shared(int a, int b) const {
    const Ids &left = nodes_[a].documents, &right = nodes_[b].documents;
    int64_t total = 0;
    for (auto i = left.begin(), j = right.begin(); i != left.end() && j != right.end();) {
      if (*i == *j) total += lengths_[*i];
      const int x = *i, y = *j;
      i += x <= y, j += y <= x;
    }
    return total;
  }

  int other_child(int id) const {
    const int parent = nodes_[id].parent;
    return parent == kNone ? kNone : nodes_[parent].children[nodes_[parent].children[0] == id];
  }

  // Puts `now` where `old` stands.
  void replace(int old, int now) {
    const int parent = nodes_[now].parent = nodes_[old].parent;
    if (parent != kNone) nodes_[parent].children[nodes_[parent].children[1] == old] = now;
  }

  // Recomputes the sets from `id` upward, as far as they change.
  void refresh(int id) {
    for (; id != kNone; id = nodes_[id].parent) {
      const Ids &a = nodes_[nodes_[id].children[0]].documents, &b = nodes_[nodes_[id].children[1]].documents;
      scratch_.clear();
      std::set_intersection(a.begin(), a.end(), b.begin(), b.end(), std::back_inserter(scratch_));
      if (scratch_ == nodes_[id].documents) return;
      nodes_[id].documents = scratch_;
    }
  }

  // Makes the tree `root` the sibling of `target`, and returns their parent.
  int join(int target, int root) {
    const int id = unused_.back();
    unused_.pop_back();
    replace(target, id);
    nodes_[id].documents = {kNone};
    nodes_[id].children[0] = target, nodes_[id].children[1] = root;
    nodes_[target].parent = nodes_[root].parent = id;
    refresh(id);
    return id;
  }

  void detach(int id, int sibling) {
    unused_.push_back(nodes_[id].parent);
    replace(nodes_[id].parent, sibling);
    nodes_[id].parent = kNone;
    refresh(nodes_[sibling].parent);
  }

  // Fills `chain_` with (node, tokens shared with `cut`) from `id` up to where `cut` changes nothing more.
  // False if that is too far, or if `id` lies inside the detached `cut`.
  bool climb(int id, int cut) {
    chain_.clear();
    for (; id != kNone; id = nodes_[id].parent) {
      if (id == cut || chain_.size() == kMaxClimb) return false;
      chain_.emplace_back(id, shared(id, cut));
      if (nodes_[id].documents.size() < nodes_[cut].documents.size() && chain_.back().second == weight(id)) break;
    }
    return true;
  }

  // Lists each document's requests, with similar requests adjacent: a long list is only searched nearby.
  void link_postings() {
    Ids free_slot(lengths_.size() + 1);
    for (const Ids& request : requests_) for (int document : request) ++free_slot[document + 1];
    std::vector<Ids> keys = requests_;
    for (Ids& key : keys) {
      std::sort(key.begin(), key.end(), [&](int a, int b) {
        return std::pair(free_slot[a + 1], a) > std::pair(free_slot[b + 1], b);
      });
    }
    similar_first_.resize(n_);
    std::iota(similar_first_.begin(), similar_first_.end(), 0);
    std::stable_sort(similar_first_.begin(), similar_first_.end(), [&](int a, int b) { return keys[a] < keys[b]; });

    std::partial_sum(free_slot.begin(), free_slot.end(), free_slot.begin());
    const Ids starts = free_slot;
    postings_.resize(starts.back());
    slots_.resize(n_);
    for (int group : similar_first_) {
      for (int document : requests_[group]) {
        const int slot = free_slot[document]++;
        postings_[slot] = {
            {slot > starts[document] ? slot - 1 : kNone, slot + 1 < starts[document + 1] ? slot + 1 : kNone},
            group, document};
        slots_[group].push_back(slot);
      }
    }
  }

  void unlink_postings(int group, const Ids& keep) {
    auto unlink = [&](int slot) {
      const Posting& posting = postings_[slot];
      if (std::binary_search(keep.begin(), keep.end(), posting.document)) return false;
      for (int side : {0, 1}) {
        if (posting.next[side] != kNone) postings_[posting.next[side]].next[!side] = posting.next[!side];
      }
      return true;
    };
    Ids& slots = slots_[group];
    slots.erase(std::remove_if(slots.begin(), slots.end(), unlink), slots.end());
  }

  std::pair<int64_t, int> best_partner(int group, Ids* near) {
    const int reach = n_ <= kSmall ? 128 : 12;
    scratch_.clear();
    for (int slot : slots_[group]) {
      for (int side : {0, 1}) {
        int at = postings_[slot].next[side];
        for (int step = 0; step < reach && at != kNone; ++step, at = postings_[at].next[side]) {
          const int other = postings_[at].group;
          if (!votes_[other]) scratch_.push_back(other);
          votes_[other] += int64_t{lengths_[postings_[at].document]} * 4096 - step;  // the nearer wins a tie
        }
      }
    }
    const auto end = scratch_.begin() + std::min(kShortlist, scratch_.size());
    std::partial_sort(scratch_.begin(), end, scratch_.end(),
                      [&](int a, int b) { return std::pair(votes_[a], b) > std::pair(votes_[b], a); });
    if (near) near->assign(scratch_.begin(), end);
    std::pair<int64_t, int> best{0, kNone};
    for (auto other = scratch_.begin(); other != end; ++other) {
      if (int64_t weight = shared(tree_[group], tree_[*other]); weight > best.first) best = {weight, *other};
    }
    for (int other : scratch_) votes_[other] = 0;
    return best;
  }

  const std::vector<Ids> requests_;  // documents, best first
  const Ids lengths_;
  const int n_, offset_, block_;
  std::vector<Node> nodes_;  // the first n_ are the leaves
  std::vector<Ids> near_;    // for each leaf, the leaves that share most with it
  Ids unused_, scratch_, similar_first_;
  std::vector<std::pair<int, int64_t>> chain_;

  // While merging, each tree is a group, named after one of its requests.
  Ids tree_;
  std::vector<Posting> postings_;
  std::vector<Ids> slots_;
  std::vector<int64_t> votes_;
};

py::tuple plan(Array offsets, Array documents, Array lengths, int head, int block) {
  const int32_t *starts = offsets.data(), *ids = documents.data(), *tokens = lengths.data();
  const py::ssize_t n = offsets.size() - 1;
  if (n < 0 || head < 0 || block < 1 || starts[0] != 0 || starts[n] != documents.size() ||
      !std::is_sorted(starts, starts + n + 1) ||
      std::any_of(tokens, tokens + lengths.size(), [](int length) { return length < 1; })) {
    throw py::value_error("offsets, lengths, head or block are out of range");
  }
  std::vector<Ids> requests(n);
  Ids last_seen(lengths.size(), kNone);
  for (int i = 0; i < n; ++i) {
    requests[i].assign(ids + starts[i], ids + starts[i + 1]);
    for (int document : requests[i]) {
      if (document < 0 || document >= lengths.size() || last_seen[document] == i) {
        throw py::value_error("a document is unknown, or stands twice in one request");
      }
      last_seen[document] = i;
    }
  }
  Array sequence(n), ranks(documents.size());
  Forest forest(std::move(requests), Ids(tokens, tokens + lengths.size()), head, block);
  int32_t *sequence_out = sequence.mutable_data(), *ranks_out = ranks.mutable_data();
  {
    py::gil_scoped_release unlocked;
    forest.merge();
    forest.refine();
    forest.emit(starts, sequence_out, ranks_out);
  }
  return py::make_tuple(sequence, ranks);
}

}  // namespace

PYBIND11_MODULE(_merge, module) { module.def("plan", &plan); }
