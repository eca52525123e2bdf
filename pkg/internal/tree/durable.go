package tree

import (
	"context"

	"golang.org/x/sys/unix"
)

// writeOut sends a file's data to its storage, which may still hold it in a cache.
func writeOut(fd int) error {
	return do("write out", func() error { return unix.SyncFileRange(fd, 0, 0, unix.SYNC_FILE_RANGE_WRITE_AND_WAIT) })
}

func fsync(fd int) error {
	return do("fsync", func() error { return unix.Fsync(fd) })
}

// syncFileSystem flushes the one file system that dir is on. That cannot be
// interrupted, so a cancelled call leaves it running.
func syncFileSystem(ctx context.Context, dir int) error {
	// A duplicate hears of the write errors since dir was opened; a new descriptor might not.
	fd, err := unix.FcntlInt(uintptr(dir), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	done := make(chan error, 1)
	go func() {
		err := do("syncfs", func() error { return unix.Syncfs(fd) })
		release(fd)
		done <- err
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}
