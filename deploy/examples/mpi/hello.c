/* Every rank writes one line of a shared file, with MPI-IO. Usage: hello FILE */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv)
{
	char host[MPI_MAX_PROCESSOR_NAME], line[MPI_MAX_PROCESSOR_NAME + 64];
	int rank, size, length, end;
	MPI_File file;

	MPI_Init(&argc, &argv);
	if (argc != 2) {
		fprintf(stderr, "usage: hello FILE\n");
		MPI_Abort(MPI_COMM_WORLD, 2);
	}
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	MPI_Get_processor_name(host, &length);
	length = snprintf(line, sizeof line, "rank %d of %d on %s\n", rank, size, host);
	MPI_Scan(&length, &end, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);

	MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
	MPI_File_open(MPI_COMM_WORLD, argv[1], MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
	MPI_File_set_size(file, 0);
	MPI_File_write_at_all(file, end - length, line, length, MPI_CHAR, MPI_STATUS_IGNORE);
	MPI_File_close(&file);

	fputs(line, stdout);
	return MPI_Finalize();
}
