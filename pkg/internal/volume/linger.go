package volume

import (
	"sync"
	"time"

	"github.com/exascaler-csi/exascaler-csi/pkg/internal/lustre"
)

// After its purge, a project may still hold files: ones that a pod has open, or another volume's.
// The driver waits this long for them to go, and then leaves the limit for good, which is always safe.
const (
	// A client keeps a file that it often opened open until its lock ages out, which can take over an hour.
	ownPatience    = 24 * time.Hour
	sharedPatience = 20 * time.Second
	// Looking for a project's next owner reads every record, so it waits until the servers have counted the purge.
	successorPatience = 10 * time.Second
)

// givesUp reports whether to stop waiting for a purged volume's project to empty.
func (k *keeper) givesUp(r *root, record Record, quota lustre.Quota) bool {
	k.mu.Lock()
	if _, seen := k.lingers[record.Token]; !seen {
		k.lingers[record.Token] = time.Now()
	}
	waited := time.Since(k.lingers[record.Token])
	k.mu.Unlock()
	switch {
	case quota.UsedInodes == 0:
		return false
	case record.Tenure != Own:
		return waited > sharedPatience
	}
	// A kill can leave a ticket that names a project which it had not yet taken, or had already freed.
	return waited > ownPatience || waited > successorPatience && k.owned.has(r, record.Project, waited/2)
}

func (k *keeper) lingering(token string) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	_, found := k.lingers[token]
	return found
}

// ownedProjects are the projects of a root's live volumes, as last read. All waiting tickets share one reading.
type ownedProjects struct {
	mu   sync.Mutex
	read time.Time
	ids  map[lustre.ProjectID]bool
}

func (o *ownedProjects) has(r *root, id lustre.ProjectID, maxAge time.Duration) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if time.Since(o.read) > maxAge {
		o.read, o.ids = time.Now(), map[lustre.ProjectID]bool{}
		names, _ := r.volumes.names() // what cannot be read now is asked about again
		for _, name := range names {
			if record, _, _ := r.volumes.get(name); record.Tenure == Own {
				o.ids[record.Project] = true
			}
		}
	}
	return o.ids[id]
}
